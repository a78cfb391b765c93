"""Streams a long call's arguments while the model is still writing them.

The syntax's `read` stays the judge of a call, once it has ended. What is sent before that is the start of the
JSON that `read` gives if the call is well formed. It never has the last brace, so the arguments of a call
that fails cannot be parsed, and nobody runs it.
"""

import json
import secrets
import string
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tokenwire_server.api.conversation import ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_NESTING, read_json, write_json
from tokenwire_server.api.reply import CallDelta, CallState
from tokenwire_server.decoding.tools.reading import MALFORMED, Cursor, PairReader, Syntax
from tokenwire_server.decoding.tools.values import Parameter

# Characters of arguments. A shorter call comes whole, so that it is never begun and then abandoned.
LONG_CALL = 128
_MOST_UNDECIDED = 64  # characters of a value that may yet be no string; after them it waits for its end
_HEX = "[0-9a-fA-F]"
# Whole characters of a JSON string: no half of an escape, or of a surrogate pair.
_JSON_CHARACTERS = (
    rf'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})*+"
)

_Result = TypeVar("_Result")
_Pieces = Generator[str, None, _Result]  # yields more JSON, or "" to wait for more of the reply


def new_call_id() -> str:
    """Nine random letters and digits, the only shape that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class CallStream:
    """The deltas of one region of calls. Only its first call streams: a region fails or stands as a whole."""

    def __init__(self, syntax: Syntax, schemas: Mapping[str, str]) -> None:
        """`schemas` has each tool's schema as JSON, by the tool's name."""
        self._syntax, self._schemas = syntax, schemas
        self._cursor = Cursor("")
        self._pieces = self._call()
        self._id = self._name = self._arguments = ""
        self._sent = 0

    def advance(self, text: str) -> list[CallDelta]:
        """`text` is the reply so far, from a little before the call."""
        if len(text) < LONG_CALL:
            return []
        self._cursor.text = text
        with suppress(*MALFORMED, InvalidRequestError):  # the stream ends there, and `read` decides
            self._arguments += "".join(iter(partial(next, self._pieces, ""), ""))
        if len(self._arguments) < max(LONG_CALL, self._sent + 1):
            return []
        self._id = self._id or new_call_id()
        delta = CallDelta(self._id, "" if self._sent else self._name, self._arguments[self._sent :])
        self._sent = len(self._arguments)
        return [delta]

    def finish(self, read: list[tuple[str, str]]) -> tuple[list[ToolCall], list[CallDelta]]:
        """The calls and their last deltas. `read` has the name and the arguments of each call, if any."""
        calls = [ToolCall(new_call_id(), name, arguments) for name, arguments in read]
        deltas = [CallDelta(call.id, call.name, call.arguments_json, CallState.COMPLETE) for call in calls]
        if not self._sent:
            return calls, deltas
        name, arguments = read[0] if read else ("", "")
        if name != self._name or not arguments.startswith(self._arguments[: self._sent]):
            return calls, [CallDelta(self._id, "", "", CallState.ABANDONED), *deltas]
        rest = CallDelta(self._id, "", arguments[self._sent :], CallState.COMPLETE)
        return [ToolCall(self._id, name, arguments), *calls[1:]], [rest, *deltas[1:]]

    def _call(self) -> _Pieces[None]:
        self._name = yield from self._when(self._syntax.read_head)
        schema = json.loads(self._schemas[self._name])
        if pairs := self._syntax.pairs:
            yield from self._pairs(pairs, schema)
        else:
            yield from self._token(r"\{")
            yield from self._members("{", "}", depth=1)

    def _when(self, read: Callable[[Cursor], _Result]) -> _Pieces[_Result]:
        """Waits until `read` succeeds. Each try waits longer than the last, which bounds their total cost."""
        cursor = self._cursor
        start, first = cursor.at, len(cursor.text)
        while True:
            with suppress(*MALFORMED):
                return read(cursor)
            cursor.at, tried = start, len(cursor.text)
            while len(cursor.text) <= tried + (tried - first) // 8:
                yield ""

    def _token(self, pattern: str) -> _Pieces[str]:
        found = yield from self._when(lambda cursor: cursor.need(rf"[ \t\r\n]*+({pattern})"))
        return str(found[1])

    def _members(self, opening: str, closing: str, depth: int) -> _Pieces[None]:
        """A JSON object or list, from after its opening, without its closing."""
        if depth > MAX_NESTING:
            raise ValueError("too deep")
        yield opening
        if (yield from self._token(rf"\{closing}|(?=\S)")):
            return
        while True:
            if opening == "{":
                yield from self._token('"')
                yield from self._string()
                yield from self._token(":")
                yield ": "
            yield from self._value(depth)
            if (yield from self._token(rf",|\{closing}")) == closing:
                return
            yield ", "

    def _value(self, depth: int) -> _Pieces[None]:
        token = yield from self._token(r'["[{]|[-+.\w]++(?=.)')
        if token == '"':
            yield from self._string()
        elif closing := {"{": "}", "[": "]"}.get(token):
            yield from self._members(token, closing, depth + 1)
            yield closing
        else:
            yield write_json(read_json("arguments", token))

    def _string(self) -> _Pieces[None]:
        """A JSON string, from after its first quote."""
        yield '"'
        while True:
            # An escape has at most 12 characters, so a longer rest that is none never becomes one.
            found = self._cursor.need(rf'({_JSON_CHARACTERS})(?:(")|(?=.{{0,11}}\Z))')
            if found[1]:
                yield _escaped(json.loads(f'"{found[1]}"'))
            yield found[2] or ""
            if found[2]:
                return

    def _pairs(self, pairs: PairReader, schema: dict[str, Any]) -> _Pieces[None]:
        """Each argument that has a next one, and the start of the last. `finish` sends the rest."""
        before = "{"
        while True:
            key = yield from self._when(pairs.read_key)
            yield f"{before}{write_json(key['key'])}: "
            parameter, sent = Parameter(key["key"], schema), ""
            for piece in self._certain_text(pairs, parameter):
                sent += piece
                yield piece
            read = partial(pairs.read_value_before_next, key=key, parameter=parameter, schemas=[schema])
            value = write_json((yield from self._when(read)))
            if not value.startswith(sent):
                return
            if rest := value[len(sent) :]:
                yield rest
            before = ", "

    def _certain_text(self, pairs: PairReader, parameter: Parameter) -> Iterator[str]:
        """The start of the value at the cursor as JSON, once it is sure to be a string."""
        held: str | None = ""
        for text in pairs.text_so_far(self._cursor):
            if held is None:
                yield _escaped(text)
            elif parameter.stays_text(held := held + text):
                yield '"' + _escaped(held)
                held = None
            elif len(held) > _MOST_UNDECIDED:
                return
            elif not text:
                yield ""


def _escaped(text: str) -> str:
    return write_json(text)[1:-1]
