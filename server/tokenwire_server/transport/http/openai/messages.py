"""Messages, tools and calls, as OpenAI's chat body writes them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenwire_server.api.conversation import Message, Tool, ToolCall, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_MESSAGES, MAX_TOOLS, write_json
from tokenwire_server.transport.http.bodies import Body, Items, Json, Neutral


class _TextPart(Body):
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


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Body):
    neutral: ClassVar[Neutral] = {"annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_TextPart], BeforeValidator(_as_parts)] | None = None
    tool_calls: Items[_Call] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""
    name: str = ""  # a result's tool; ignored, since its call names it too
    parsed: Any = None  # a copy of the content that OpenAI's client adds; ignored

    def as_message(self, field: str) -> Message:
        if self.name and self.role != "tool":
            raise InvalidRequestError(f"{field}.name", "is not supported")
        if self.content is None and not self.tool_calls:
            raise InvalidRequestError(f"{field}.content", "is required")
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content or ()),
            [call.as_call() for call in self.tool_calls],
            self.tool_call_id,
        )


class _Function(Body):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Tool(Body):
    type: Literal["function"] = "function"
    function: _Function

    def as_tool(self) -> Tool:
        function = self.function
        schema = "" if function.parameters is None else write_json(function.parameters)
        return Tool(function.name, function.description, schema, function.strict)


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
