"""The items of a response's `input`, and their translation into a chat's messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from tokenwire_server.api.conversation import Message, ToolCall
from tokenwire_server.api.limits import MAX_MESSAGES
from tokenwire_server.transport.http.bodies import ANY, Body, Items, Neutral
from tokenwire_server.transport.http.openai.messages import CACHE_HINTS, as_parts


class _Part(Body):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "annotations": ANY, "logprobs": ANY, "parsed": ANY}
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


_Parts = Annotated[Items[_Part], BeforeValidator(as_parts)]


class _Item(Body):
    # What an output item has beside its content. Callers send those back as they came.
    neutral: ClassVar[Neutral] = dict.fromkeys(("type", "id", "status", "phase", "parsed_arguments"), ANY)


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def as_message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, _text_of(self.content))


class _Reasoning(_Item):
    content: _Parts = Field([])
    summary: _Parts = Field([])

    def as_message(self) -> Message:
        return Message("assistant", "", reasoning=_text_of(self.content or self.summary))


class _Call(_Item):
    call_id: str
    name: str
    arguments: str

    def as_message(self) -> Message:
        return Message("assistant", "", [ToolCall(self.call_id, self.name, self.arguments)])


class _CallOutput(_Item):
    call_id: str
    output: _Parts
    name: str = ""  # its tool; ignored, since its call names it too

    def as_message(self) -> Message:
        return Message("tool", _text_of(self.output), tool_call_id=self.call_id)


_AnyItem = _Message | _Reasoning | _Call | _CallOutput
_KINDS: dict[str, type[_AnyItem]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _CallOutput,
}


def _text_of(parts: Sequence[_Part]) -> str:
    return "\n".join(part.text for part in parts)


def _as_item(value: Any) -> _AnyItem:
    """Validate an item by its type. A pydantic union would add that type to the path in each error."""
    kind = (value.get("type") if isinstance(value, dict) else None) or "message"
    if not (isinstance(kind, str) and kind in _KINDS):
        raise ValueError(f"its type must be one of {', '.join(_KINDS)}")
    return _KINDS[kind].model_validate(value)


def _as_items(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("must be a string or a list of items")
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


InputItems = Annotated[
    Items[Annotated[_AnyItem, PlainValidator(_as_item)]],
    Field(max_length=MAX_MESSAGES),
    BeforeValidator(_as_items),
]


def _continues(turn: Message, item: Message) -> bool:
    """Whether the item is more of that assistant's turn, which is its thinking and then text and calls."""
    if turn.role != "assistant" or item.role != "assistant":
        return False
    # Nothing may come between a call and its result.
    return bool(turn.tool_calls or item.tool_calls) or not turn.content


def as_messages(instructions: str, items: Sequence[_AnyItem]) -> tuple[list[Message], dict[str, str]]:
    """The chat's messages, and for errors the body's name for each message and call."""
    messages = [Message("system", instructions)] if instructions else []
    message_names = {"chat.messages[0]": "instructions"} if instructions else {}
    inner_names = {}
    for index, item in enumerate(items):
        message = item.as_message()
        if messages and _continues(messages[-1], message):
            turn = messages.pop()
            message = replace(
                turn,
                content=turn.content + message.content,
                reasoning=turn.reasoning + message.reasoning,
                tool_calls=[*turn.tool_calls, *message.tool_calls],
            )
        theirs, ours = f"input[{index}]", f"chat.messages[{len(messages)}]"
        message_names.setdefault(ours, theirs)
        if isinstance(item, _Call):
            call = f"{ours}.tool_calls[{len(message.tool_calls) - 1}]"
            inner_names |= {f"{call}.id": f"{theirs}.call_id", call: theirs}
        elif isinstance(item, _CallOutput):
            inner_names[f"{ours}.tool_call_id"] = f"{theirs}.call_id"
        messages.append(message)
    return messages, inner_names | message_names
