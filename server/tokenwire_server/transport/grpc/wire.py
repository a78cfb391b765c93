"""Parses a request, after a walk over its bytes has shown what parsing will cost.

Two bytes on the wire can be a whole message in memory, and protobuf's parser has no limit on them.
"""

from typing import TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_REQUEST_FIELDS
from tokenwire_server.api.reply import VERSION
from tokenwire_server.serving.memory.buffers import Reservation
from tokenwire_server.serving.memory.estimates import VALUE_BYTES, text_bytes

_Message = TypeVar("_Message", bound=Message)
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_PACKED_BYTES = 8  # one byte can be an int32, in an array that grows by doubling


def parse(kind: type[_Message], data: bytes, reservation: Reservation) -> _Message:
    """The message. Its memory is counted until the call ends."""
    try:
        walk = _Walk(data)
        walk.message(kind.DESCRIPTOR, 0, len(data))  # type: ignore[arg-type]
        size = len(data) + text_bytes(data) + walk.fields * VALUE_BYTES + walk.packed * _PACKED_BYTES
        reservation.take(size, "the request")
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidRequestError("request", f"is not a valid {kind.DESCRIPTOR.name}") from None


def refuse_unknown_fields(message: Message) -> None:
    """Reject a message with unknown fields, so that a newer client's parameter is never ignored."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequestError("request", f"has a field that tokenwire {VERSION} does not know")


class _Walk:
    """Counts the fields of a serialized message at every depth, and the bytes of its packed numbers."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.fields = self.packed = 0

    def message(self, descriptor: Descriptor, position: int, end: int) -> None:
        while position < end:
            tag, position = self._varint(position)
            self.fields += 1
            if self.fields > MAX_REQUEST_FIELDS:
                raise InvalidRequestError(
                    "request", f"has more than {MAX_REQUEST_FIELDS} fields, which is the limit"
                )
            if tag & 7 == _VARINT:
                _, position = self._varint(position)
            elif tag & 7 == _DELIMITED:
                size, start = self._varint(position)
                if (position := start + size) > end or tag >> 32:
                    raise DecodeError
                if field := descriptor.fields_by_number.get(tag >> 3):
                    if field.message_type:
                        self.message(field.message_type, start, position)
                    elif field.cpp_type != field.CPPTYPE_STRING:
                        self.packed += size
            else:
                position += _FIXED_SIZES.get(tag & 7, 0)

    def _varint(self, position: int) -> tuple[int, int]:
        if (first := self._data[position]) < 0x80:
            return first, position + 1
        value = 0
        for index, byte in enumerate(self._data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 1
        raise DecodeError
