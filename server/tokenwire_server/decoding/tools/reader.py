"""Extracts tool calls from a reply's streamed text, with transformers' response parser."""

import secrets
import string
from collections.abc import Callable, Collection
from typing import Any

from tokenwire_server.api.conversation import Chat, ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import read_json, write_json

# What the parser, or `_call`, raises for a malformed call.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, InvalidRequestError)


def new_call_id() -> str:
    """A random call id of nine letters and digits, the only shape that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class CallReader:
    """A streaming tool call parser. Anything but a complete call of a known tool stays in the text."""

    def __init__(self, new_parser: Callable[[], Any], chat: Chat, markers: Collection[int]) -> None:
        self._new_parser = new_parser
        self._parser = new_parser()
        self._names = {tool.name for tool in chat.tools}
        self._single = not chat.parallel_tool_calls
        self._pending = ""  # fed, and not yet known as text or as a call
        self._text = ""
        self._calls: list[ToolCall] = []
        self.markers = markers  # special tokens that the parser has to see
        self.has_read_a_call = False

    @property
    def satisfied(self) -> bool:
        return self._single and self.has_read_a_call

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        # One character at a time, because a parser that raises does not say how far it had come.
        for character in text:
            self._pending += character
            self._take(self._parser.feed, character)
        if last:
            self._take(lambda: self._parser.finalize()[1])
        taken = self._text, self._calls
        self._text, self._calls = "", []
        return taken

    def _take(self, events_of: Callable[..., list[dict[str, Any]]], *text: str) -> None:
        try:
            for event in () if self.satisfied else events_of(*text):
                match event["field"], event["type"]:
                    case "content", "region_chunk" if not self.satisfied:
                        self._text += event["text"]
                        self._pending = self._pending[len(event["text"]) :]
                    case "tool_calls", "region_close":
                        values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                        calls = [self._call(value.get("function", value)) for value in values]
                        self._calls += calls[:1] if self._single else calls
                        self._pending, self.has_read_a_call = "", self.has_read_a_call or bool(calls)
        except _MALFORMED:
            self._text += self._pending
            self._pending, self._parser = "", self._new_parser()

    def _call(self, function: dict[str, Any]) -> ToolCall:
        if function["name"] not in self._names or not isinstance(function["arguments"], dict):
            raise ValueError("not a call of a known tool")
        arguments = write_json(function["arguments"])
        read_json("arguments", arguments)  # the caller has to be able to send it back
        return ToolCall(new_call_id(), function["name"], arguments)
