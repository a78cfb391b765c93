"""One HTTP call: a bounded JSON body in, JSON or server-sent events out, cancelled if the caller leaves."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire_server.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    TooLargeError,
    UnauthenticatedError,
)
from tokenwire_server.limits import MAX_LABEL_BYTES, MAX_REQUEST_BYTES, check_size, read_json
from tokenwire_server.observing.record import Record
from tokenwire_server.transport.calls import Calls

_BODY_SECONDS = 60
# Parsing holds the GIL for a time that follows the number of values, and so delays every stream.
_MAX_SEPARATORS = 2**20
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}


def http_status(error: RequestError) -> int:
    return 413 if isinstance(error, TooLargeError) else _STATUSES.get(error.status, 500)


class Exchange:
    record: Record

    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.body = b""
        self._send = send
        self._streaming = False
        self._headers: dict[str, str] = {}

    def begin(self, record: Record) -> None:
        self.record = record
        self._headers["x-request-id"] = record.request_id[:MAX_LABEL_BYTES]

    async def read_body(self) -> None:
        def check(size: int) -> None:
            if size > MAX_REQUEST_BYTES:
                raise TooLargeError(f"the body has more than {MAX_REQUEST_BYTES} bytes, which is the limit")

        check(int(self.request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in self.request.stream():
                    body += piece
                    check(len(body))
        except TimeoutError:
            raise InvalidRequestError("body", f"did not arrive within {_BODY_SECONDS} s") from None
        self.body = bytes(body)

    def take_json(self) -> dict[str, Any]:
        """Call it on a thread. The bytes are let go, since a reply can take minutes."""
        body, self.body = self.body, b""
        check_size("body", sum(map(body.count, b",[{")), _MAX_SEPARATORS, "commas and brackets")
        try:
            value = read_json("body", body.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InvalidRequestError("body", f"is not UTF-8: byte {error.start} is invalid") from None
        if not isinstance(value, dict):
            raise InvalidRequestError("body", "must be a JSON object")
        return value

    async def reply(self, value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        text = await asyncio.to_thread(json.dumps, value)  # many logprobs take a while
        response = Response(text, status, {**self._headers, **(headers or {})}, "application/json")
        await response(self.request.scope, self.request.receive, self._send)

    async def event(self, value: object) -> None:
        """The status goes out with the first, so that a refusal until then is an ordinary error."""
        if not self._streaming:
            self._streaming = True
            # The last asks nginx not to hold events back.
            headers = {
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
                "x-accel-buffering": "no",
            }
            raw = Response(status_code=204, headers=headers | self._headers).raw_headers
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        # ASCII, because some clients also split lines at U+2028.
        data = value if isinstance(value, str) else json.dumps(value)
        await self._send(
            {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True}
        )

    async def fail(self, error: RequestError, body: object) -> None:
        if self._streaming:
            await self.event(body)
        elif isinstance(error, OverloadedError):
            await self.reply(body, http_status(error), {"retry-after": str(math.ceil(error.retry_seconds))})
        elif isinstance(error, UnauthenticatedError):
            await self.reply(body, http_status(error), {"www-authenticate": "Bearer"})
        else:
            await self.reply(body, http_status(error))

    async def end(self) -> None:
        if self._streaming:
            await self._send({"type": "http.response.body"})


@dataclass
class Endpoint:
    """An ASGI application for one route."""

    calls: Calls
    method: str  # its name in the log and the metrics
    answer: Callable[[Exchange], Awaitable[None]]
    describe_error: Callable[[RequestError], object]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(Request(scope, receive), send)
        headers = exchange.request.headers
        try:
            with self.calls.open(self.method, headers, headers.get("x-request-id", "")) as record:
                exchange.begin(record)
                try:
                    await exchange.read_body()
                    await _until_disconnect(self.answer(exchange), receive)
                except ClientDisconnect:
                    record.status = "CANCELLED"
        except RequestError as error:
            await exchange.fail(error, self.describe_error(error.with_traceback(None)))
        await exchange.end()


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(receive())  # after the body, only the connection's end can come
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
        await asyncio.wait([working])  # until its jobs are dropped
    if working.cancelled():
        raise ClientDisconnect
    working.result()
