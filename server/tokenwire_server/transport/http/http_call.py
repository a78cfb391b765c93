"""The I/O of one HTTP call: a bounded JSON body in, and JSON or server-sent events out."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from tokenwire_server.api.errors import InvalidRequestError, RequestError, TooLargeError
from tokenwire_server.api.limits import MAX_REQUEST_BYTES, check_size, read_json
from tokenwire_server.transport.http.bodies import Body, Json
from tokenwire_server.transport.http.errors import headers_of, status_of
from tokenwire_server.transport.http.unknown_fields import ignored_fields

_Body = TypeVar("_Body", bound=Body)
_BODY_SECONDS = 60
# Parsing holds the GIL in proportion to the number of values, and so delays every stream.
_MAX_SEPARATORS = 2**20
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds events back
}


def _check_length(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLargeError(f"the body has more than {MAX_REQUEST_BYTES} bytes, which is the limit")


def _dumps_incrementally(value: object) -> str:
    """Serialize in Python steps. `json.dumps` would hold the GIL for a whole reply, stalling all streams."""
    return "".join(json.JSONEncoder().iterencode(value))


class HttpCall:
    def __init__(self, request: Request, send: Send, unknown_fields: str) -> None:
        self.request = request
        self.headers: dict[str, str] = {}  # of the response
        self.ignored_fields: list[str] = []  # for the reply's `tokenwire` object
        self._unknown_fields = unknown_fields
        self._body = bytearray()
        self._send = send
        self._streaming = False

    async def read_body(self) -> None:
        _check_length(int(self.request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in self.request.stream():
                    self._body += piece
                    _check_length(len(self._body))
        except TimeoutError:
            self.headers["connection"] = "close"
            raise InvalidRequestError("body", f"did not arrive within {_BODY_SECONDS} s") from None

    async def body(self, read: Callable[[Json], _Body]) -> _Body:
        """Parse and validate the body on a worker thread."""

        def validated() -> _Body:
            body = read(self._take_json())
            self.ignored_fields = ignored_fields(body, self._unknown_fields)
            return body

        return await asyncio.to_thread(validated)

    def _take_json(self) -> Json:
        """Parse the body and free its bytes, since a reply can take minutes."""
        body, self._body = self._body, bytearray()
        check_size("body", sum(map(body.count, b",[{")), _MAX_SEPARATORS, "commas and brackets")
        try:
            value = read_json("body", body.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InvalidRequestError("body", f"is not UTF-8: byte {error.start} is invalid") from None
        if not isinstance(value, dict):
            raise InvalidRequestError("body", "must be a JSON object")
        return value

    async def reply(self, value: object) -> None:
        await self._respond(await asyncio.to_thread(_dumps_incrementally, value), 200, self.headers)

    async def event(self, value: Json | str, name: str = "") -> None:
        """Send a server-sent event. The 200 goes with the first, so an earlier error has its own status."""
        if not self._streaming:
            self._streaming = True
            headers = Headers(_STREAM_HEADERS | self.headers).raw
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        # ASCII, because some clients also split lines at U+2028.
        line = f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n"
        if name:
            line = f"event: {name}\n{line}"
        await self._send({"type": "http.response.body", "body": line.encode(), "more_body": True})

    async def fail(self, error: RequestError, body: Json) -> None:
        if self._streaming:
            await self.event(body)
        else:
            await self._respond(json.dumps(body), status_of(error), self.headers | headers_of(error))

    async def end(self) -> None:
        if self._streaming:
            await self._send({"type": "http.response.body"})

    async def _respond(self, text: str, status: int, headers: Mapping[str, str]) -> None:
        response = Response(text, status, headers, "application/json")
        await response(self.request.scope, self.request.receive, self._send)
