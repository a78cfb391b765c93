"""The items of a response's `input`, and their translation into a chat's messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tokenwire_server.api.conversation import Message, ToolCall
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.api.limits import MAX_MESSAGES
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Neutral, by_type, string_or_list
from tokenwire_server.transport.http.openai.messages import (
    AS_PARTS,
    CACHE_HINTS,
    DETAIL,
    read_data_url,
)
from tokenwire_server.transport.http.responses.tools import function_name, input_as_arguments


class _Part(Body):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "annotations": ANY, "logprobs": ANY, "parsed": ANY}
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def as_part(self, field: str) -> str:
        return self.text


class _ImagePart(Body):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, **DETAIL}
    type: Literal["input_image"]
    image_url: str

    def as_part(self, field: str) -> Image:
        return read_data_url(f"{field}.image_url", self.image_url)


_Parts = Annotated[Items[_Part], AS_PARTS]
_Content = Annotated[Items[Annotated[_Part | _ImagePart, by_type(_Part, _ImagePart)]], AS_PARTS]


class _Item(Body):
    # What an output item has beside its content. Callers send those back as they came.
    neutral: ClassVar[Neutral] = dict.fromkeys(("id", "status", "phase", "parsed_arguments"), ANY)


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def as_message(self, field: str) -> Message:
        parts = [part.as_part(f"{field}.content[{n}]") for n, part in enumerate(self.content)]
        return Message("system" if self.role == "developer" else self.role, "").with_parts(parts)


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])

    def as_message(self, field: str) -> Message:
        return Message("assistant", "", reasoning=_text_of(self.content or self.summary))


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str

    def as_message(self, field: str) -> Message:
        return _calling(self, self.arguments)


class _CustomCall(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    def as_message(self, field: str) -> Message:
        return _calling(self, input_as_arguments(self.input))


class _CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content
    # Its tool; ignored, since its call names it too.
    name: str = ""
    namespace: str = ""

    def as_message(self, field: str) -> Message:
        parts = [part.as_part(f"{field}.output[{n}]") for n, part in enumerate(self.output)]
        return Message("tool", "", tool_call_id=self.call_id).with_parts(parts)


def _calling(call: _Call | _CustomCall, arguments: str) -> Message:
    return Message(
        "assistant", "", [ToolCall(call.call_id, function_name(call.namespace, call.name), arguments)]
    )


def _text_of(parts: Sequence[_Part]) -> str:
    return "\n".join(part.text for part in parts)


_AnyItem = _Message | _Reasoning | _Call | _CustomCall | _CallOutput
InputItems = Annotated[
    Items[Annotated[_AnyItem, by_type(_Message, _Reasoning, _Call, _CustomCall, _CallOutput)]],
    Field(max_length=MAX_MESSAGES),
    string_or_list("items", lambda text: {"role": "user", "content": text}),
]


@dataclass
class _Turn:
    """The items that make one message. An assistant's turn is its thinking, its text and its calls."""

    pieces: list[Message] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def takes(self, piece: Message) -> bool:
        last = self.pieces[-1]
        # Text ends a turn, unless it has calls: nothing may come between those and their results.
        goes_on = bool(self.calls or piece.tool_calls) or not last.text
        return last.role == piece.role == "assistant" and goes_on

    def as_message(self) -> Message:
        first = self.pieces[0]
        said = [piece for piece in self.pieces if piece.content or piece.parts]
        parts = said[0].parts if len(said) == 1 else ()
        content = "" if parts else "".join(piece.text for piece in said)
        reasoning = "".join(piece.reasoning for piece in self.pieces)
        return Message(first.role, content, self.calls, first.tool_call_id, reasoning=reasoning, parts=parts)


def as_messages(instructions: str, items: Sequence[_AnyItem]) -> tuple[list[Message], dict[str, str]]:
    """The chat's messages, and for errors the body's name for each message and call."""
    turns = [_Turn([Message("system", instructions)])] if instructions else []
    message_names = {"chat.messages[0]": "instructions"} if instructions else {}
    inner_names: dict[str, str] = {}
    for index, item in enumerate(items):
        piece = item.as_message(f"input[{index}]")
        if not (turns and turns[-1].takes(piece)):
            turns.append(_Turn())
        turn, theirs, ours = turns[-1], f"input[{index}]", f"chat.messages[{len(turns) - 1}]"
        message_names.setdefault(ours, theirs)
        if isinstance(item, _Call | _CustomCall):
            call = f"{ours}.tool_calls[{len(turn.calls)}]"
            inner_names |= {f"{call}.id": f"{theirs}.call_id", call: theirs}
        elif isinstance(item, _CallOutput):
            inner_names[f"{ours}.tool_call_id"] = f"{theirs}.call_id"
        turn.pieces.append(piece)
        turn.calls += piece.tool_calls
    return [turn.as_message() for turn in turns], inner_names | message_names
