"""Messages, tools and calls, as OpenAI's chat body writes them."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, WrapValidator

from tokenwire_server.api.conversation import Message, Tool, ToolCall, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.api.limits import MAX_MESSAGES, MAX_TOOLS, write_json
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Json, Neutral, by_type, string_or_list

# Where a hosted API should cut its prompt cache. Here every prefix is cached.
CACHE_HINTS: Neutral = {"cache_control": ANY, "prompt_cache_breakpoint": ANY}
AS_PARTS = string_or_list("parts", lambda text: {"type": "text", "text": text})


class _TextPart(Body):
    neutral: ClassVar[Neutral] = CACHE_HINTS
    type: Literal["text"]
    text: str

    def as_part(self, field: str) -> str:
        return self.text


# The model's processor chooses the resolution, which is its best.
DETAIL: Neutral = {"detail": ("auto", "high", "original")}


class _ImageUrl(Body):
    neutral: ClassVar[Neutral] = DETAIL
    url: str


class _ImagePart(Body):
    neutral: ClassVar[Neutral] = CACHE_HINTS
    type: Literal["image_url"]
    image_url: _ImageUrl

    def as_part(self, field: str) -> Image:
        return read_data_url(f"{field}.image_url.url", self.image_url.url)


def read_data_url(field: str, url: str) -> Image:
    header, _, payload = url.partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise InvalidRequestError(field, "must be a data: URL in base64; the server fetches nothing")
    return read_base64(field, payload)


def read_base64(field: str, payload: str) -> Image:
    try:
        return Image(base64.b64decode(payload, validate=True), field)
    except ValueError:
        raise InvalidRequestError(field, "is not valid base64") from None


_Part = Annotated[_TextPart | _ImagePart, by_type(_TextPart, _ImagePart)]
# A string stays one. As a part, it would double the time to read a long chat.
_OR_TEXT = WrapValidator(lambda value, as_parts: value if isinstance(value, str) else as_parts(value))


class _CalledFunction(Body):
    name: str
    arguments: Any = ""  # text from OpenAI's clients, and an object from Hugging Face's
    parsed_arguments: Any = None  # a copy that OpenAI's client adds; ignored


class _Call(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction
    index: int = 0  # from a stream; ignored, since the list has the same order

    def as_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else write_json(arguments)
        return ToolCall(self.id, self.function.name, text)


class _Message(Body):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "annotations": ANY, "provider_specific_fields": ANY}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_Part], AS_PARTS, _OR_TEXT] | None = None
    tool_calls: Items[_Call] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_call_id: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # the same, under its newer name
    parsed: Any = None  # a copy of the content that OpenAI's client adds; ignored

    def as_message(self, field: str) -> Message:
        reasoning = self.reasoning_content or self.reasoning
        if self.reasoning not in ("", reasoning):
            raise InvalidRequestError(f"{field}.reasoning", "differs from reasoning_content")
        if self.content is None and not (self.tool_calls or reasoning):
            raise InvalidRequestError(f"{field}.content", "is required")
        content: str | list[_Part] = self.content or ""
        message = Message(
            "system" if self.role == "developer" else self.role,
            content if isinstance(content, str) else "",
            [call.as_call() for call in self.tool_calls],
            self.tool_call_id,
            reasoning=reasoning,
            name="" if self.role == "tool" else self.name,  # a result is named by its call
        )
        if isinstance(content, str):
            return message
        return message.with_parts([part.as_part(f"{field}.content[{n}]") for n, part in enumerate(content)])


class Function(Body):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def as_tool(self) -> Tool:
        schema = "" if self.parameters is None else write_json(self.parameters)
        return Tool(self.name, self.description, schema, self.strict)


class _Tool(Body):
    neutral: ClassVar[Neutral] = CACHE_HINTS
    type: Literal["function"] = "function"
    function: Function


def _as_tool_choice(value: object) -> ToolMode | str:
    match value:
        case "auto" | "none" | "required":
            return ToolMode[str(value).upper()]
        # Hugging Face's client leaves the type out.
        case {"function": {"name": str(name), **more}, **rest} if rest in ({}, {"type": "function"}):
            if not any(more.values()):
                return name
    raise ValueError('must be "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}')


Messages = Annotated[Items[_Message], Field(max_length=MAX_MESSAGES)]
Tools = Annotated[Items[_Tool], Field(max_length=MAX_TOOLS)]
ToolChoice = Annotated[
    ToolMode | str, BeforeValidator(_as_tool_choice, Literal["auto", "none", "required"] | Json)
]


def as_messages(field: str, messages: Sequence[_Message]) -> list[Message]:
    return [message.as_message(f"{field}[{index}]") for index, message in enumerate(messages)]
