"""Ends a gRPC call with the status and the google.rpc details of its error."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.api.errors import InternalError, InvalidRequestError, OverloadedError, RequestError
from tokenwire_server.serving.record import Record
from tokenwire_server.transport.calls import Calls

Context = grpc.aio.ServicerContext[Any, Any]

# A caller's own timer cancels its call a little before ours would, as the timeout is rounded up on its way.
_SLACK_SECONDS, _SLACK_FRACTION = 0.1, 0.01


@asynccontextmanager
async def open_call(
    calls: Calls, context: Context, method: str, request_id: str = "", admin: bool = False
) -> AsyncIterator[Record]:
    """`Calls.open` for gRPC: aborts with the error's status.

    No other exception gets past it, since gRPC would send that exception's text to the caller.
    """
    headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
    try:
        with calls.open(method, headers, request_id, admin) as record:
            record.peer = context.peer()
            try:
                yield record
            except asyncio.CancelledError:
                record.status = _cancellation_status(context, record)
                raise
            except grpc.aio.BaseError:
                # A write fails when the caller has gone, and then there is nobody to tell.
                record.status = _cancellation_status(context, record)
        return
    except RequestError as error:
        # The traceback is dropped: its reference cycle would keep the request until the next GC.
        status = _status_of(error.with_traceback(None))
    await context.abort_with_status(rpc_status.to_status(status))


def _cancellation_status(context: Context, record: Record) -> str:
    left = context.time_remaining()
    slack = _SLACK_SECONDS + _SLACK_FRACTION * (time.monotonic() - record.arrival)
    return "DEADLINE_EXCEEDED" if left is not None and left < slack else "CANCELLED"


def _status_of(error: RequestError) -> status_pb2.Status:
    details: list[Message] = []
    match error:
        case InvalidRequestError():
            violation = {"field": error.field, "description": error.problem}
            details.append(error_details_pb2.BadRequest(field_violations=[violation]))
        case OverloadedError():
            details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_seconds)))
        case InternalError():
            details.append(error_details_pb2.RequestInfo(request_id=error.request_id))
    status = status_pb2.Status(code=grpc.StatusCode[error.status].value[0], message=str(error))
    for detail in details:
        status.details.add().Pack(detail)
    return status
