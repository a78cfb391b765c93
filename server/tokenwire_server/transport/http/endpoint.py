"""Runs one HTTP call: authenticates it, answers it, and cancels it if the client disconnects."""

import asyncio
import re
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokenwire_server.api.errors import (
    InvalidRequestError,
    RequestError,
    UnsupportedFieldError,
    forget_frames,
)
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.http.connections import connection_of
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.route import Route

_ID_HEADER = "x-request-id"
_ID = re.compile(rf"[ -~]{{1,{MAX_LABEL_BYTES}}}")


@dataclass
class Endpoint:
    """An ASGI application for one route."""

    route: Route
    calls: Calls
    unknown_fields: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call = HttpCall(request, send, self.route.bodies, self.unknown_fields)
        sent_id = request.headers.get(_ID_HEADER, "")
        request_id = sent_id if _ID.fullmatch(sent_id) else uuid.uuid4().hex
        call.headers |= dict.fromkeys((_ID_HEADER, self.route.api.id_header), request_id)
        peer = ":".join(map(str, request.client or ()))
        try:
            with (
                self.calls.open(self.route.method, request.headers, peer, request_id) as record,
                connection_of(scope).kept_for(record.principal),
            ):
                if sent_id not in ("", request_id):
                    raise InvalidRequestError(
                        _ID_HEADER, f"must be at most {MAX_LABEL_BYTES} ASCII characters"
                    )
                self._check_query(request)
                try:
                    await call.read_body(record.reservation)
                    record.received = True
                    await _until_disconnect(self._deliver(call, record), receive)
                except ClientDisconnect as disconnect:
                    forget_frames(disconnect)
                    record.status = "CANCELLED"
        except RequestError as error:
            forget_frames(error)
            await call.fail(error, self.route.api.describe_error(error))
        await call.end()

    def _check_query(self, request: Request) -> None:
        for name, value in request.query_params.multi_items():
            if name not in self.route.query:
                raise UnsupportedFieldError(name[:MAX_LABEL_BYTES], "is not supported in the URL")
            if value.lower() != self.route.query[name]:
                raise InvalidRequestError(name, f"must be {self.route.query[name]}")

    async def _deliver(self, call: HttpCall, record: Record) -> None:
        """Answer, and wait until the reply has been sent, so that the drain and the log wait too."""
        await self.route.answer(call, record)
        if not await connection_of(call.request.scope).flushed():
            raise ClientDisconnect


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    working = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())  # after the body, only the connection's end can come
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        working.cancel()
        await asyncio.wait([working])  # until its jobs are dropped
    if working.cancelled():
        raise ClientDisconnect
    working.result()
