"""The reply parser: splits streamed text into reasoning, content and calls, on transformers' response parser.

That parser finds the regions and holds back what may be the start of a tag. Each region is taken as raw text,
so that whatever turns out to be no call can go to the content whole.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import read_json, write_json
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.stops import AnswerStopScanner, Preamble, StopScanner
from tokenwire_server.decoding.thought import Phase
from tokenwire_server.decoding.tools.reading import MALFORMED, SPACE, Region, Syntax
from tokenwire_server.decoding.tools.streaming import CallStream
from tokenwire_server.decoding.tools.strings import StringGuard
from tokenwire_server.prompts.forms.thinking import Thinking

_RAW = {"content_args": {"strip": False}, "repeats": True}
# The parser gets these markers in place of the prompt. The second says that the prompt left a thought open.
_ANCHOR, _OPEN_THOUGHT = "\0", "\1"


@dataclass(frozen=True)
class Reading:
    """How one reply is to be read."""

    thinking: Thinking
    phase: Phase  # the phase in which the reply starts
    separate: bool  # whether a thought goes to `reasoning`, or stays in the text with its tags
    markers: Mapping[str, int]  # the special tokens that the parser has to see
    hide_markers: bool  # whether those that frame nothing are left out of the text
    chat: Chat | None = None
    syntax: Syntax | None = None  # of the chat's calls, if it offers tools
    streams_calls: bool = False  # whether a long call's deltas come before its end
    text_or_calls: bool = False  # whether a reply that has begun as text has no call

    @property
    def finds_only_a_thought(self) -> bool:
        """Whether an answer is plain text, with no call, marker or framing in it."""
        return not (self.syntax or self.markers or self.thinking.answer_opening)

    def preamble(self) -> Preamble:
        """The patterns of a separated thought, and of what then opens the answer."""
        opening, closing = map(regex.escape, self.thinking.tags)
        gap = "".join(f"{letter}?" for letter in self.thinking.gap)
        if answer := regex.escape(self.thinking.answer_opening.strip()):
            # gpt-oss has a second channel for text, and may name a format in either.
            answer = SPACE + answer.replace("final", r"(?:final|commentary)(?:\ ?<\|constrain\|>\w+)?")
        return Preamble(SPACE + opening + SPACE, SPACE + closing + gap, answer, self.phase is Phase.THOUGHT)

    def response_template(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"content": {**_RAW}}
        if self.phase is not Phase.ANSWER:
            fields["thinking"] = self._thought_field() | _RAW
        framing = self._framing()
        if self.syntax:
            region = self.syntax.region
            # The opening takes one more character, so that a region is never empty or closed by its opening.
            calls = {
                "open_pattern": f"(?P<opening>(?>{region.opening}).)",
                "transform": ["{opening}", "{content}"],
            }
            fields["tool_calls"] = (
                calls | ({"close_pattern": region.closing} if region.closing else {}) | _RAW
            )
            framing += [region.trailer] if region.trailer else []
        # Unused markers get their own field: in a shared pattern, one would beat a longer text it starts.
        # Of two fields that match the same text, the parser takes the one whose name comes first.
        unused = [marker for marker in self.markers if self.separate or marker not in self.thinking.opening]
        if self.hide_markers and unused:
            fields["unused"] = {"open": unused, "close_pattern": "(?=)"} | _RAW
        if framing:
            fields["content"]["close_pattern"] = "|".join(framing)
        return {"start_anchor": _ANCHOR, "fields": fields}

    def _thought_field(self) -> dict[str, str]:
        opening, closing = map(regex.escape, self.thinking.tags)
        if not self.separate:
            start = rf"\A{_OPEN_THOUGHT}" if self.phase is Phase.THOUGHT else rf"\A(?={SPACE}{opening})"
            return {"open_pattern": start, "close_pattern": f"(?<={closing})"}
        space = "" if self.chat and self.chat.continue_final_message else SPACE
        preamble = self.preamble()
        starts = [rf"\A{_OPEN_THOUGHT}{space}" if preamble.starts_in_thought else rf"\A{preamble.opening}"]
        if self.thinking.answer_opening:  # channels come in any order
            starts.append(f"(?<={closing}){SPACE}{opening}")
        return {"open_pattern": "|".join(starts), "close_pattern": preamble.closing}

    def _framing(self) -> list[str]:
        """Patterns for what only frames the answer."""
        closing, patterns = regex.escape(self.thinking.tags[1]), []
        if (answer := self.preamble().answer_opening) and (self.separate or self.hide_markers):
            patterns.append(rf"(?<=\A|{closing}){answer}")
            patterns += [closing] if self.hide_markers else []
        return patterns


class ReplyParser:
    """Anything but a complete call of a known tool, outside the thinking, stays text."""

    def __init__(self, new_parser: Callable[..., Any], reading: Reading) -> None:
        """`new_parser` is a tokenizer's `get_response_parser`."""
        prefix = _ANCHOR + _OPEN_THOUGHT if reading.phase is Phase.THOUGHT else ""
        self._parser = new_parser(reading.response_template(), prefix=prefix)
        self._reading = reading
        tools = reading.chat.offered_tools if reading.chat else ()
        self._schemas = {tool.name: tool.parameters_json_schema for tool in tools}
        self._single = bool(reading.chat and not reading.chat.parallel_tool_calls)
        self._region = reading.syntax.region if reading.syntax else Region("")
        self._strings = StringGuard(self._region.closing_letter)
        self._call: CallStream | None = None  # while a region of calls is open
        self._unread = ""  # the end of the reply, which holds an open call: the parser keeps its opening back
        self.markers = reading.markers.values()
        self.has_read_a_call = False
        self._is_text = False  # whether what looks like a call is part of a constrained text
        self.is_done = False  # whether nothing is held back, and all further text would pass unchanged

    def stop_scanner(self, stops: Sequence[str]) -> StopScanner:
        """Stops apply to the answer, unless one holds the tag that ends a thought and so is meant for it."""
        reading = self._reading
        is_apart = reading.separate and reading.phase is not Phase.ANSWER
        if stops and is_apart and not any(reading.thinking.tags[1] in stop for stop in stops):
            return AnswerStopScanner(stops, reading.preamble())
        return StopScanner(stops)

    @property
    def satisfied(self) -> bool:
        """Whether the reply has the one call that it may have."""
        return self._single and self.has_read_a_call

    def feed(self, text: str, end_token: str | None = None) -> Chunk:
        """What more text adds to the reply. The last text comes with its end token's, which may be ""."""
        chunk = Chunk()
        if self._reading.streams_calls:
            self._unread += text
        for piece in self._strings.pieces(text):
            self._add(
                chunk, self._parser.feed(self._strings.guarded(piece, bool(self._call))), end_token or ""
            )
        if end_token is not None:
            self._add(chunk, self._parser.finalize()[1], end_token)
        elif self._call and not self._is_text:
            chunk.call_deltas += self._call.advance(self._unread)
        return chunk

    def _add(self, chunk: Chunk, events: list[dict[str, Any]], end_token: str) -> None:
        for event in events:
            if self._unread and "text" in event and event["field"] != "tool_calls":
                self._unread = self._unread.partition(event["text"])[2]
            match event["field"], event["type"]:
                case _ if self.satisfied:
                    break
                case "thinking", "region_chunk" if self._reading.separate:
                    chunk.reasoning += event["text"]
                case "thinking" | "content", "region_chunk":
                    chunk.text += event["text"]
                    self.is_done = event["field"] == "content" and self._reading.finds_only_a_thought
                    self._is_text |= self._reading.text_or_calls and not self.has_read_a_call
                case "tool_calls", "region_open":
                    assert self._reading.syntax
                    self._call = CallStream(self._reading.syntax, self._schemas)
                case "tool_calls", "region_close":
                    self._end_calls(chunk, self._strings.restored("".join(event["value"])), end_token)

    def _end_calls(self, chunk: Chunk, written: str, end_token: str) -> None:
        assert self._call
        read = [] if self._is_text else self._calls_in(written, end_token)
        calls, deltas = self._call.finish(read[: 1 if self._single else None])
        self._call, self._unread = None, self._unread.partition(written)[2]
        chunk.tool_calls += calls
        chunk.call_deltas += deltas
        chunk.text += "" if calls else self._as_text(written)
        self.has_read_a_call |= bool(calls)

    def _as_text(self, call: str) -> str:
        aside = self._region.aside
        return (
            call.replace(aside, "") if self._reading.hide_markers and aside in self._reading.markers else call
        )

    def _calls_in(self, text: str, end_token: str) -> list[tuple[str, str]]:
        assert self._reading.syntax
        schemas = {name: json.loads(schema) for name, schema in self._schemas.items() if name in text}
        try:
            return [self._checked(*call) for call in self._reading.syntax.read(text, schemas, end_token)]
        except (*MALFORMED, InvalidRequestError):
            return []

    def _checked(self, name: str, arguments: Any) -> tuple[str, str]:
        if name not in self._schemas or not isinstance(arguments, dict):
            raise ValueError("not a call of a known tool")
        read_json("arguments", text := write_json(arguments))  # the caller has to be able to send it back
        return name, text
