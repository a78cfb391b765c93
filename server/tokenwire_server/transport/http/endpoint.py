"""Runs one HTTP call: authenticates it, answers it, and cancels it if the client disconnects."""

import asyncio
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokenwire_server.api.errors import InvalidRequestError, RequestError
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.serving.record import Record
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.http.bodies import Json
from tokenwire_server.transport.http.http_call import HttpCall

_ID_HEADER = "x-request-id"
_ID = re.compile(rf"[ -~]{{1,{MAX_LABEL_BYTES}}}")


@dataclass
class Endpoint:
    """An ASGI application for one route."""

    calls: Calls
    method: str  # its name in the log and the metrics
    answer: Callable[[HttpCall, Record], Awaitable[None]]
    describe_error: Callable[[RequestError], Json]
    unknown_fields: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call = HttpCall(request, send, self.unknown_fields)
        sent_id = request.headers.get(_ID_HEADER, "")
        request_id = call.headers[_ID_HEADER] = sent_id if _ID.fullmatch(sent_id) else uuid.uuid4().hex
        try:
            with self.calls.open(self.method, request.headers, request_id) as record:
                record.peer = str(request.client)
                if sent_id not in ("", request_id):
                    raise InvalidRequestError(
                        _ID_HEADER, f"must be at most {MAX_LABEL_BYTES} ASCII characters"
                    )
                if parameter := next(iter(request.query_params), None):
                    raise InvalidRequestError(parameter[:MAX_LABEL_BYTES], "is not supported in the URL")
                try:
                    await call.read_body()
                    await _until_disconnect(self.answer(call, record), receive)
                except ClientDisconnect:
                    record.status = "CANCELLED"
        except RequestError as error:
            # The traceback is dropped: its reference cycle would keep the request until the next GC.
            await call.fail(error, self.describe_error(error.with_traceback(None)))
        await call.end()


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
