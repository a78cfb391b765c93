"""A chat request: its messages, its tools and their calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, Self

from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.api.limits import (
    MAX_CONSTRAINT_BYTES,
    MAX_IMAGES,
    MAX_LABEL_BYTES,
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    check_size,
    read_json,
    write_json,
)

Role = Literal["system", "user", "assistant", "tool"]

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_EFFORT = re.compile(r"[A-Za-z0-9_.-]{0,32}")
_NO_PARAMETERS = '{"type": "object", "properties": {}, "additionalProperties": false}'


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters_json_schema: str = ""
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments_json: str


class ToolMode(Enum):
    AUTO = auto()
    NONE = auto()
    REQUIRED = auto()


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    tool_name: str = ""  # the tool that this message is a result of; `Chat.checked` fills it in
    reasoning: str = ""
    name: str = ""
    parts: Sequence[str | Image] = ()  # in place of `content`, if there are several or an image

    @property
    def text(self) -> str:
        """The content as one string, in which text parts are a line each."""
        return self.content or "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    def with_parts(self, parts: Sequence[str | Image]) -> Self:
        """The message with this content. Several texts stay apart, since each template joins them its way."""
        if len(parts) == 1 and isinstance(parts[0], str):
            return replace(self, content=parts[0], parts=())
        return replace(self, content="", parts=parts or ())


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolMode | str = ToolMode.AUTO  # or the name of a tool
    parallel_tool_calls: bool = True
    # The template's options. Where one is None or empty, the deployment's default applies.
    thinking: bool | None = None
    reasoning_effort: str = ""
    template_kwargs_json: str = ""
    continue_final_message: bool | None = None
    configured_variables: Mapping[str, Any] | None = None  # from the config file, and so trusted
    is_finished: bool = False  # rendered as in training, with no prompt for a reply

    @property
    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice is ToolMode.NONE else self.tools

    @property
    def needs_grammar(self) -> bool:
        return self.forces_call or any(tool.strict for tool in self.offered_tools)

    @property
    def forces_call(self) -> bool:
        return bool(self.offered_tools) and self.tool_choice is not ToolMode.AUTO

    @property
    def involves_tools(self) -> bool:
        return bool(self.offered_tools) or any(message.tool_calls for message in self.messages)

    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    def with_images(self, edit: Callable[[Image], Image]) -> Self:
        messages = [
            replace(
                message, parts=[edit(part) if isinstance(part, Image) else part for part in message.parts]
            )
            for message in self.messages
        ]
        return replace(self, messages=messages)

    def texts(self) -> list[str]:
        """Every free-text string that the caller supplied."""
        texts: list[str] = []

        def note(text: str) -> str:
            texts.append(text)
            return text

        self.edited(note)
        return texts

    def edited(self, edit: Callable[[str], str], edit_reply: Callable[[str], str] | None = None) -> Self:
        """A copy with `edit` applied to each free-text string, or `edit_reply` to the assistant's own."""

        def edited_message(message: Message) -> Message:
            edit_said = edit_reply if edit_reply and message.role == "assistant" else edit
            return Message(
                message.role,
                edit_said(message.content),
                [ToolCall(edit(c.id), c.name, edit(c.arguments_json)) for c in message.tool_calls],
                edit(message.tool_call_id),
                message.tool_name,
                edit_said(message.reasoning),
                edit(message.name),
                [edit_said(part) if isinstance(part, str) else part for part in message.parts],
            )

        messages = [*map(edited_message, self.messages)]
        tools = [
            Tool(tool.name, edit(tool.description), edit(tool.parameters_json_schema), tool.strict)
            for tool in self.tools
        ]
        return replace(
            self, messages=messages, tools=tools, template_kwargs_json=edit(self.template_kwargs_json)
        )

    def checked(self, max_bytes: int) -> Self:
        """The validated chat. Its JSON is re-serialized, so that no escape can hide a control token."""
        check_size("chat.messages", len(self.messages), MAX_MESSAGES, "messages")
        check_size("chat.tools", len(self.tools), MAX_TOOLS, "tools")
        check_size("chat.messages", sum(len(message.parts) for message in self.messages), MAX_PARTS, "parts")
        check_size("chat.messages", len(self.images()), MAX_IMAGES, "images")
        names = sum(len(call.name) for message in self.messages for call in message.tool_calls)
        size = names + sum(len(text.encode()) for text in self.texts())
        check_size("chat", size, max_bytes, "bytes", ContextLengthError)
        schemas = sum(len(tool.parameters_json_schema.encode()) for tool in self.tools)
        check_size("chat.tools", schemas, MAX_CONSTRAINT_BYTES, "bytes of schemas")
        tools = [_checked_tool(f"chat.tools[{index}]", tool) for index, tool in enumerate(self.tools)]
        known = {tool.name for tool in tools}
        if len(known) < len(tools):
            raise InvalidRequestError("chat.tools", "has two tools of the same name")
        if isinstance(self.tool_choice, str) and self.tool_choice not in known:
            raise InvalidRequestError("chat.tool_choice", f"no tool is named {self.tool_choice[:128]!r}")
        if self.tool_choice is ToolMode.REQUIRED and not tools:
            raise InvalidRequestError("chat.tool_choice", "requires a call, and the chat has no tools")
        if not _EFFORT.fullmatch(self.reasoning_effort):
            raise InvalidRequestError(
                "chat.reasoning_effort", 'must be a word such as "low", "high" or "none"'
            )
        variables = self.template_kwargs_json
        variables = variables and write_json(_read_object("chat.template_kwargs_json", variables))
        return replace(
            self, messages=_checked_messages(self.messages), tools=tools, template_kwargs_json=variables
        )


def _check_name(field: str, name: str) -> None:
    if not _TOOL_NAME.fullmatch(name):
        raise InvalidRequestError(f"{field}.name", "must be 1 to 128 letters, digits, '_', '-' and '.'")


def _read_object(field: str, text: str) -> dict[str, Any]:
    if not isinstance(value := read_json(field, text), dict):
        raise InvalidRequestError(field, "must be a JSON object")
    return value


def _checked_tool(field: str, tool: Tool) -> Tool:
    _check_name(field, tool.name)
    field += ".parameters_json_schema"
    schema = _read_object(field, tool.parameters_json_schema or _NO_PARAMETERS)
    if schema.get("type", "object") != "object":
        raise InvalidRequestError(field, 'must describe an object, with "type": "object"')
    return replace(tool, parameters_json_schema=write_json(schema))


def _checked_call(field: str, call: ToolCall) -> ToolCall:
    _check_name(field, call.name)
    check_size(f"{field}.id", len(call.id.encode()), MAX_LABEL_BYTES, "bytes")
    arguments = _read_object(f"{field}.arguments_json", call.arguments_json or "{}")
    return replace(call, arguments_json=write_json(arguments))


def _checked_messages(messages: Sequence[Message]) -> list[Message]:
    checked = []
    open_calls: list[ToolCall] = []
    for index, message in enumerate(messages):
        field = f"chat.messages[{index}]"
        check_size(f"{field}.name", len(message.name.encode()), MAX_LABEL_BYTES, "bytes")
        if message.role not in ("user", "tool") and (images := message.images):
            raise InvalidRequestError(
                images[0].field, "is an image, which only a user's message or a tool's result can have"
            )
        if message.reasoning and message.role != "assistant":
            raise InvalidRequestError(f"{field}.reasoning", "only the assistant thinks")
        if message.tool_calls:
            if message.role != "assistant":
                raise InvalidRequestError(f"{field}.tool_calls", "only the assistant makes calls")
            check_size(f"{field}.tool_calls", len(message.tool_calls), MAX_TOOLS, "calls")
            calls = [_checked_call(f"{field}.tool_calls[{n}]", c) for n, c in enumerate(message.tool_calls)]
            message, open_calls = replace(message, tool_calls=calls), list(calls)
        if message.role == "tool":
            call = next((call for call in open_calls if message.tool_call_id in ("", call.id)), None)
            if call is None:
                raise InvalidRequestError(
                    f"{field}.tool_call_id", "names no open call of the last message that made any"
                )
            open_calls.remove(call)
            message = replace(message, tool_call_id=call.id, tool_name=call.name)
        elif message.tool_call_id:
            raise InvalidRequestError(f"{field}.tool_call_id", "is only for a tool's message")
        checked.append(message)
    return checked
