"""The I/O of one HTTP call: a bounded JSON body in, and JSON or server-sent events out."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Send

from tokenwire_server.api import limits
from tokenwire_server.api.errors import InvalidRequestError, RequestError
from tokenwire_server.serving.memory.buffers import Reservation
from tokenwire_server.serving.memory.estimates import USUAL_GROWTH
from tokenwire_server.transport.http.body.base import Body, Json
from tokenwire_server.transport.http.body.reading import parse_body, receive_body
from tokenwire_server.transport.http.body.unknown_fields import ignored_fields
from tokenwire_server.transport.http.errors import headers_of, status_of

_Body = TypeVar("_Body", bound=Body)
_PIECE_BYTES = 64 * 2**10
_ITEMS_AT_ONCE = 1024
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # stops nginx from buffering events
}


def _json_pieces(value: Any) -> Iterator[str]:
    """`json.dumps` in short pieces. A whole reply at once would hold the GIL, stalling all streams."""
    if isinstance(value, dict) and _nests(value.values()):
        for index, (key, item) in enumerate(value.items()):
            name = key if isinstance(key, str) else json.dumps(key)
            yield f"{', ' if index else '{'}{json.dumps(name)}: "
            yield from _json_pieces(item)
        yield "}"
    elif isinstance(value, list | tuple) and value:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = value[start : start + _ITEMS_AT_ONCE]
            if not _nests(items):
                yield f"{', ' if start else '['}{json.dumps(items)[1:-1]}"
                continue
            for index, item in enumerate(items, start):
                yield ", " if index else "["
                yield from _json_pieces(item)
        yield "]"
    elif isinstance(value, np.ndarray):  # pydantic writes floats much faster than json does
        yield to_json(value.tolist()).decode()
    else:
        yield json.dumps(value)


def _nests(items: Iterable[object]) -> bool:
    return not {dict, list, tuple, np.ndarray}.isdisjoint(map(type, items))


def _serialized(value: object) -> bytearray:
    data = bytearray()
    for piece in _json_pieces(value):
        data += piece.encode()
    return data


def _event(value: Json | str) -> bytes:
    """An event that has a `type` is named by it, as the Responses and Messages APIs expect."""
    name = "" if isinstance(value, str) else value.get("type")
    # JSON is escaped to ASCII, because some clients also split lines at U+2028.
    line = f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n"
    return (f"event: {name}\n{line}" if name else line).encode()


class HttpCall:
    def __init__(
        self, request: Request, send: Send, bodies: Collection[type[Body]], unknown_fields: str
    ) -> None:
        self.request = request
        self.headers: dict[str, str] = {}  # of the response
        self.ignored_fields: list[str] = []  # for the reply's `tokenwire` object
        self._bodies = bodies
        self._unknown_fields = unknown_fields
        self._body = bytearray()
        self._reservation = Reservation()
        self._send = send
        self._started = False

    async def read_body(self, reservation: Reservation) -> None:
        self._reservation = reservation
        try:
            self._body = await receive_body(self.request, reservation)
        except TimeoutError:
            self.headers["connection"] = "close"
            raise InvalidRequestError("body", f"did not arrive within {limits.MAX_BODY_SECONDS} s") from None

    async def body(self, read: Callable[[Json], _Body]) -> _Body:
        """Parse and validate the body."""

        def validated() -> _Body:
            body = read(parse_body(self._body, self._reservation))
            assert type(body) in self._bodies, "the route table, and so /openapi.json, lacks this body"
            self.ignored_fields = ignored_fields(body, self._unknown_fields)
            return body

        return await self._reservation.convert(validated, len(self._body) * USUAL_GROWTH)

    async def reply(self, value: object) -> None:
        await self._respond(await self._reservation.convert(lambda: _serialized(value)), 200, self.headers)

    async def event(self, value: Json | str) -> None:
        await self._stream(_event(value))

    async def events(self, values: Iterable[Json], size: int) -> None:
        """Send the events of one chunk, whose memory is `size`. A large one's are built on a thread."""
        await self._stream(await self._reservation.convert(lambda: b"".join(map(_event, values)), size))

    async def fail(self, error: RequestError, body: Json) -> None:
        self._body = bytearray()
        if self._started:
            await self.event(body)
        else:
            await self._respond(json.dumps(body).encode(), status_of(error), self.headers | headers_of(error))

    async def end(self) -> None:
        if self._started:
            await self._send({"type": "http.response.body"})

    async def _respond(self, data: bytes | bytearray, status: int, headers: Mapping[str, str]) -> None:
        await self._start(
            status, {**headers, "content-length": str(len(data)), "content-type": "application/json"}
        )
        await self._write(data)

    async def _stream(self, data: bytes) -> None:
        """Send server-sent events. The 200 goes with the first, so an earlier error has its own status."""
        if not self._started:
            await self._start(200, _STREAM_HEADERS | self.headers)
        await self._write(data)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": status, "headers": Headers(headers).raw})

    async def _write(self, data: bytes | bytearray) -> None:
        # Write in pieces, each after the last has left, so that the connection never copies a whole reply.
        for start in range(0, len(data), _PIECE_BYTES):
            piece = bytes(data[start : start + _PIECE_BYTES])
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
