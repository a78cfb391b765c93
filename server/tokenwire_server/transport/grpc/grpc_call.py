"""The I/O of one gRPC call, and the handlers that run a servicer's methods as such calls.

Every method is registered as a stream of bytes each way, which is the same on the wire. For a unary method
gRPC would read and parse the request before the key is checked, and send the reply after the call is logged.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from tokenwire_server.api import limits
from tokenwire_server.api.errors import InvalidRequestError, RequestError, forget_frames
from tokenwire_server.serving.memory.estimates import USUAL_GROWTH
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.grpc import wire
from tokenwire_server.transport.grpc.status import Context, set_status

_Message = TypeVar("_Message", bound=Message)
_Converted = TypeVar("_Converted")
# A caller's own timer cancels its call a little before ours would, as the timeout is rounded up on its way.
_SLACK_SECONDS, _SLACK_FRACTION = 0.1, 0.01


class _NoRequestError(Exception):
    """The call ended without a request: its caller left, or gRPC refused the message for its size."""


class GrpcCall:
    """One authenticated call, as a servicer sees it."""

    def __init__(self, context: Context, record: Record) -> None:
        self.context = context
        self.record = record

    async def read(self, kind: type[_Message], convert: Callable[[_Message], _Converted]) -> _Converted:
        """Receive the request, parse it and convert it."""
        record = self.record
        try:
            async with (
                record.reservation.reading(limits.MAX_REQUEST_BYTES),
                asyncio.timeout(limits.MAX_BODY_SECONDS),
            ):
                data = await self.context.read()
        except TimeoutError:
            raise InvalidRequestError(
                "request", f"did not arrive within {limits.MAX_BODY_SECONDS} s"
            ) from None
        if not isinstance(data, bytes):
            raise _NoRequestError
        record.received = True

        def converted() -> _Converted:
            message = wire.parse(kind, data, record.reservation)
            record.request_id = getattr(message, "request_id", "") or record.request_id
            wire.refuse_unknown_fields(message)
            return convert(message)

        with record.reservation.borrowed(len(data), "the request"):
            return await record.reservation.convert(converted, len(data) * USUAL_GROWTH)

    async def write(self, build: Callable[[], Message], size: int = 0) -> None:
        """Build a message and wait until it has been sent. `size` is the estimate of its memory."""
        data = await self.record.reservation.convert(lambda: build().SerializeToString(), size)
        await self.context.write(data)


def handlers(
    service: ServiceDescriptor, servicer: object, calls: Calls, admin: bool = False
) -> grpc.GenericRpcHandler:
    """The service's handlers. The servicer has a method that takes a GrpcCall for each of its RPCs."""

    # `handle` is no generator: gRPC leaves an abandoned one to the GC, and its work would go on meanwhile.
    async def handle(method: str, _: Any, context: Context) -> None:
        answer: Callable[[GrpcCall], Awaitable[None]] = getattr(servicer, method)
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        try:
            with calls.open(method, headers, _peer_of(context), admin=admin) as record:
                try:
                    await answer(GrpcCall(context, record))
                except asyncio.CancelledError:
                    record.status = _cancellation_status(context, record)
                    raise
                except (grpc.aio.BaseError, _NoRequestError):  # a write fails when the caller has gone
                    record.status = _cancellation_status(context, record)
                    context.set_code(grpc.StatusCode[record.status])
        except RequestError as error:  # `calls.open` lets out no other, whose text gRPC would leak
            forget_frames(error)
            set_status(context, error)

    by_name: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        name: grpc.stream_stream_rpc_method_handler(partial(handle, name)) for name in service.methods_by_name
    }
    return grpc.method_handlers_generic_handler(service.full_name, by_name)


def _peer_of(context: Context) -> str:
    """The address as HTTP gives it, from a name such as "ipv4:10.0.0.7:53124" or "ipv6:%5B::1%5D:53124"."""
    return context.peer().partition(":")[2].replace("%5B", "").replace("%5D", "")


def _cancellation_status(context: Context, record: Record) -> str:
    left = context.time_remaining()
    slack = _SLACK_SECONDS + _SLACK_FRACTION * (time.monotonic() - record.arrival)
    return "DEADLINE_EXCEEDED" if left is not None and left < slack else "CANCELLED"
