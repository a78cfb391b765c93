"""The reply parser: splits streamed text into reasoning, content and calls, on transformers' response parser.

That parser finds the regions and holds back what may be the start of a tag. Each region is taken as raw text,
so that whatever turns out to be no call can go to the content whole.
"""

import json
import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from tokenwire_server.api.conversation import Chat, ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import read_json, write_json
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.thought import Phase
from tokenwire_server.decoding.tools.reading import MALFORMED, SPACE, Syntax
from tokenwire_server.prompts.thinking import Thinking

_RAW = {"content_args": {"strip": False}, "repeats": True}


@dataclass(frozen=True)
class Reading:
    """How one reply is to be read."""

    thinking: Thinking
    phase: Phase  # in which the prompt has left it
    separate: bool  # whether a thought goes to `reasoning`, or stays in the text with its tags
    markers: Mapping[str, int]  # the special tokens that the parser has to see
    hide_markers: bool  # whether those that frame nothing are left out of the text
    chat: Chat | None = None
    syntax: Syntax | None = None  # of the chat's calls, if it offers tools

    def response_template(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"content": {**_RAW}}
        if self.phase is not Phase.ANSWER:
            fields["thinking"] = self._thought_field() | _RAW
        framing = self._framing()
        if self.syntax:
            region = self.syntax.region
            # With one more character, a region is never empty, and never ends at its own opening.
            calls = {
                "open_pattern": f"(?P<opening>(?>{region.opening}).)",
                "transform": ["{opening}", "{content}"],
            }
            fields["tool_calls"] = (
                calls | ({"close_pattern": region.closing} if region.closing else {}) | _RAW
            )
            framing += [region.trailer] if region.trailer else []
        if framing:
            fields["content"]["close_pattern"] = "|".join(framing)
        return {"start_anchor": "\0", "fields": fields}  # the parser never sees the prompt

    def _thought_field(self) -> dict[str, str]:
        opening, closing = map(regex.escape, self.thinking.tags)
        if not self.separate:
            start = r"\A" if self.phase is Phase.THOUGHT else rf"\A(?={SPACE}{opening})"
            return {"open_pattern": start, "close_pattern": f"(?<={closing})"}
        starts = [rf"\A{SPACE}" if self.phase is Phase.THOUGHT else rf"\A{SPACE}{opening}{SPACE}"]
        if self.thinking.answer_opening:  # channels come in any order
            starts.append(f"(?<={closing}){SPACE}{opening}")
        gap = "".join(f"{letter}?" for letter in self.thinking.gap)
        return {"open_pattern": "|".join(starts), "close_pattern": SPACE + closing + gap}

    def _framing(self) -> list[str]:
        """Patterns for what only frames the answer."""
        closing, patterns = regex.escape(self.thinking.tags[1]), []
        if (answer := self.thinking.answer_opening.strip()) and (self.separate or self.hide_markers):
            # gpt-oss has a second channel for text, and may name a format in either.
            spelled = regex.escape(answer).replace("final", r"(?:final|commentary)(?:\ ?<\|constrain\|>\w+)?")
            patterns.append(rf"(?<=\A|{closing}){SPACE}{spelled}")
            patterns += [closing] * self.hide_markers
        if self.hide_markers:
            patterns += map(regex.escape, self.markers)
        return patterns


def _new_call_id() -> str:
    """Nine random letters and digits, the only shape that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class ReplyParser:
    """Anything but a complete call of a known tool, outside the thinking, stays text."""

    def __init__(self, new_parser: Callable[..., Any], reading: Reading) -> None:
        """`new_parser` is a tokenizer's `get_response_parser`."""
        self._parser = new_parser(reading.response_template(), prefix="")
        self._reading = reading
        tools = reading.chat.offered_tools if reading.chat else ()
        self._schemas = {tool.name: tool.parameters_json_schema for tool in tools}
        self._single = bool(reading.chat and not reading.chat.parallel_tool_calls)
        self.markers = reading.markers.values()
        self.has_read_a_call = False

    @property
    def satisfied(self) -> bool:
        """Whether the reply has the one call that it may have."""
        return self._single and self.has_read_a_call

    def feed(self, text: str, end_token: str | None = None) -> Chunk:
        """What more text adds to the reply. The last text comes with its end token's, which may be ""."""
        events = self._parser.feed(text) if text else []
        if end_token is not None:
            events += self._parser.finalize()[1]
        chunk = Chunk()
        for event in events:
            match event["field"], event["type"]:
                case _ if self.satisfied:
                    break
                case "thinking", "region_chunk" if self._reading.separate:
                    chunk.reasoning += event["text"]
                case "thinking" | "content", "region_chunk":
                    chunk.text += event["text"]
                case "tool_calls", "region_close":
                    written = "".join(event["value"])
                    calls = self._calls_in(written, end_token or "")
                    chunk.tool_calls += calls[:1] if self._single else calls
                    chunk.text += "" if calls else written
                    self.has_read_a_call |= bool(calls)
        return chunk

    def _calls_in(self, text: str, end_token: str) -> list[ToolCall]:
        assert self._reading.syntax
        schemas = {name: json.loads(schema) for name, schema in self._schemas.items() if name in text}
        try:
            return [self._checked(*call) for call in self._reading.syntax.read(text, schemas, end_token)]
        except (*MALFORMED, InvalidRequestError):
            return []

    def _checked(self, name: str, arguments: Any) -> ToolCall:
        if name not in self._schemas or not isinstance(arguments, dict):
            raise ValueError("not a call of a known tool")
        read_json("arguments", text := write_json(arguments))  # the caller has to be able to send it back
        return ToolCall(_new_call_id(), name, text)
