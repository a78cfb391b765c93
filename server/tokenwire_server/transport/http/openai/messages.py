"""Messages, tools and calls, as OpenAI's chat body writes them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenwire_server.api.conversation import Message, Tool, ToolCall, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_MESSAGES, MAX_TOOLS, write_json
from tokenwire_server.transport.http.bodies import ANY, Body, Items, Json, Neutral

# Where a hosted API should cut its prompt cache. Here every prefix is cached.
CACHE_HINTS: Neutral = {"cache_control": ANY, "prompt_cache_breakpoint": ANY}


class _TextPart(Body):
    neutral: ClassVar[Neutral] = CACHE_HINTS
    type: Literal["text"]
    text: str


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


def as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Body):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, "annotations": ANY, "provider_specific_fields": ANY}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_TextPart], BeforeValidator(as_parts)] | None = None
    tool_calls: Items[_Call] = Field([], max_length=MAX_TOOLS)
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
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content or ()),
            [call.as_call() for call in self.tool_calls],
            self.tool_call_id,
            reasoning=reasoning,
            name="" if self.role == "tool" else self.name,  # a result is named by its call
        )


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
ToolChoice = Annotated[ToolMode | str, BeforeValidator(_as_tool_choice)]


def as_messages(field: str, messages: Sequence[_Message]) -> list[Message]:
    return [message.as_message(f"{field}[{index}]") for index, message in enumerate(messages)]
