"""Anthropic's messages and content blocks, and their translation into a chat's messages."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tokenwire_server.api.conversation import Message, Role, ToolCall
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.api.limits import MAX_MESSAGES, MAX_PARTS, write_json
from tokenwire_server.transport.http.anthropic.signatures import thinking_in
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Json, Neutral, by_type
from tokenwire_server.transport.http.openai.messages import AS_PARTS, CACHE_HINTS, read_base64

# Claude Code opens its system prompt with this line for Anthropic's gateway. It changes between
# requests, so in the prompt it would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*\n?")
_ERROR = "Error"  # no chat template has a place for is_error


class _Block(Body):
    neutral: ClassVar[Neutral] = CACHE_HINTS


class _Text(_Block):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "citations": [[]], "parsed_output": ANY}
    type: Literal["text"]
    text: str

    def as_part(self, field: str) -> str:
        return self.text


class _Base64Source(Body):
    type: Literal["base64"]
    media_type: str = ""  # the file's own bytes decide
    data: str


class _Image(_Block):
    type: Literal["image"]
    source: _Base64Source

    def as_part(self, field: str) -> Image:
        return read_base64(f"{field}.source.data", self.source.data)


class _Thinking(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class _ToolUse(_Block):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "caller": [{"type": "direct"}]}
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(_Block):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "status": ["completed"]}
    type: Literal["tool_result"]
    tool_use_id: str = Field(min_length=1)
    content: Annotated[Items[Annotated[_Text | _Image, by_type(_Text, _Image)]], AS_PARTS] = Field([])
    is_error: bool = False

    def as_parts(self, field: str) -> list[str | Image]:
        parts = [block.as_part(f"{field}.content[{n}]") for n, block in enumerate(self.content)]
        if not self.is_error:
            return parts
        match parts:
            case [str(text), *rest]:
                return [text if text.startswith(_ERROR) else f"{_ERROR}: {text}", *rest]
        return [_ERROR, *parts]


_AnyBlock = _Text | _Image | _Thinking | _ToolUse | _ToolResult
_ONLY_ROLE = {"image": "user", "tool_result": "user", "thinking": "assistant", "tool_use": "assistant"}


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[_AnyBlock, by_type(_Text, _Image, _Thinking, _ToolUse, _ToolResult)]],
        Field(max_length=MAX_PARTS),
        AS_PARTS,
    ]


Messages = Annotated[Items[_Message], Field(max_length=MAX_MESSAGES)]
System = Annotated[Items[_Text], Field(max_length=MAX_PARTS), AS_PARTS]


@dataclass
class _Turn:
    """The blocks that make one of the chat's messages."""

    role: Role
    origin: str  # the field of the body at which it starts
    parts: list[str | Image] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: dict[str, ToolCall] = field(default_factory=dict)  # by their fields in the body
    call_id: str = ""

    def add(self, origin: str, block: _Text | _Image | _Thinking | _ToolUse) -> None:
        if isinstance(block, _Thinking):
            self.thoughts.append(block.thinking or thinking_in(f"{origin}.signature", block.signature))
        elif isinstance(block, _ToolUse):
            self.calls[origin] = ToolCall(block.id, block.name, write_json(block.input))
        elif part := block.as_part(origin):
            self.parts.append(part)

    def as_message(self) -> Message:
        calls, reasoning = list(self.calls.values()), "".join(self.thoughts)
        return Message(self.role, "", calls, self.call_id, reasoning=reasoning).with_parts(self.parts)

    def field_names(self, ours: str) -> Iterator[tuple[str, str]]:
        for index, origin in enumerate(self.calls):
            yield f"{ours}.tool_calls[{index}].arguments_json", f"{origin}.input"
            yield f"{ours}.tool_calls[{index}]", origin
        yield f"{ours}.tool_call_id", f"{self.origin}.tool_use_id"
        yield f"{ours}.tool_calls", f"{self.origin}.content"
        yield ours, self.origin


def as_messages(
    system: Sequence[_Text], messages: Sequence[_Message]
) -> tuple[list[Message], dict[str, str]]:
    """The chat's messages, and for errors the body's name for each message and call."""
    texts = [block.text for block in system]
    if texts and (header := _BILLING_HEADER.match(texts[0])):
        texts[0] = texts[0][header.end() :]
    turns = [_Turn("system", "system", [text for text in texts if text])] if any(texts) else []
    for index, message in enumerate(messages):
        _add_message(turns, f"messages[{index}]", message)
    last = turns[-1] if turns else None
    if last and last.role == "assistant" and not (last.parts or last.thoughts or last.calls):
        turns.pop()  # an empty prefill
    names = (pair for n, turn in enumerate(turns) for pair in turn.field_names(f"chat.messages[{n}]"))
    return [turn.as_message() for turn in turns], dict(names)


def _add_message(turns: list[_Turn], field: str, message: _Message) -> None:
    """Each result is a turn of its own. Other blocks of one role make one turn, across messages too."""

    def open_turn() -> _Turn:
        if not turns or turns[-1].role != message.role:
            turns.append(_Turn(message.role, field))
        return turns[-1]

    if not message.content:
        open_turn()
    for index, block in enumerate(message.content):
        origin = f"{field}.content[{index}]"
        if (role := _ONLY_ROLE.get(block.type, message.role)) != message.role:
            raise InvalidRequestError(origin, f"has the type {block.type}, which needs the role {role}")
        if isinstance(block, _ToolResult):
            turns.append(_Turn("tool", origin, block.as_parts(origin), call_id=block.tool_use_id))
        else:
            open_turn().add(origin, block)
