"""Receives a request's body and parses it as a JSON object, within the limits and the caller's buffers."""

import asyncio

from starlette.requests import Request

from tokenwire_server.api import limits
from tokenwire_server.api.errors import InvalidRequestError, TooLargeError
from tokenwire_server.serving.memory.buffers import Reservation
from tokenwire_server.serving.memory.estimates import VALUE_BYTES, text_bytes
from tokenwire_server.transport.http.body.base import Json

# Parsing holds the GIL in proportion to the number of values, and so delays every stream.
_MAX_SEPARATORS = 2**20


async def receive_body(request: Request, reservation: Reservation) -> bytearray:
    """The body's bytes. A declared length is counted at once, so that a refusal comes before the upload."""
    body, counted = bytearray(), 0

    def count(size: int) -> None:
        nonlocal counted
        if size > limits.MAX_REQUEST_BYTES:
            raise TooLargeError(
                f"the body has more than {limits.MAX_REQUEST_BYTES} bytes, which is the limit"
            )
        if size > counted:
            reservation.take(size - counted, "the request")
            counted = size

    count(int(request.headers.get("content-length", 0)))
    async with asyncio.timeout(limits.MAX_BODY_SECONDS):
        async for piece in request.stream():
            count(len(body) + len(piece))
            body += piece
    return body


def parse_body(body: bytearray, reservation: Reservation) -> Json:
    """Parse the body and free its bytes, since a reply can take minutes."""
    separators = sum(map(body.count, b",[{"))
    limits.check_size("body", separators, _MAX_SEPARATORS, "commas and brackets")
    received, strings = len(body), text_bytes(body)
    reservation.take(strings + separators * VALUE_BYTES, "the request")
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError("body", f"is not UTF-8: byte {error.start} is invalid") from None
    body.clear()
    reservation.give_back(received)
    with reservation.borrowed(strings, "the request"):
        value = limits.read_json("body", text)
    if not isinstance(value, dict):
        raise InvalidRequestError("body", "must be a JSON object")
    return value
