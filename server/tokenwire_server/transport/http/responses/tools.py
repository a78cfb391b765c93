"""The tools of a response. A chat template knows only functions, so every other kind is shown as one."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from tokenwire_server.api.conversation import Tool, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_TOOLS, write_json
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Json, Neutral, by_type
from tokenwire_server.transport.http.openai.messages import CACHE_HINTS, Function

_INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_INPUT_START = '{"input": "'
_STRING_CHARACTERS = re.compile(r'(?:[^"\\]++|\\.)*+')
# Nothing here searches for tools, so a deferred one is shown at once.
_NEUTRAL: Neutral = {**CACHE_HINTS, "defer_loading": ANY, "allowed_callers": [["direct"]]}


def function_name(namespace: str, name: str) -> str:
    """What the model calls a tool. Models have seen few dots in names, since OpenAI allows none."""
    return f"{namespace}__{name}" if namespace else name


def input_as_arguments(text: str) -> str:
    return write_json({"input": text})


def input_in(arguments: str) -> str:
    """A custom call's input. Other arguments go as they are, so that the tool can say what is wrong."""
    match json.loads(arguments):
        case {"input": str(text), **rest} if not rest:
            return text
    return arguments


class InputStream:
    """Reads a custom call's input from its deltas, which never end inside an escape."""

    def __init__(self) -> None:
        self._state: Literal["before", "inside", "after"] = "before"

    def feed(self, arguments: str) -> str:
        if self._state == "before":
            self._state = "inside" if arguments.startswith(_INPUT_START) else "after"
            arguments = arguments.removeprefix(_INPUT_START)
        if self._state == "after" or not (found := _STRING_CHARACTERS.match(arguments)):
            return ""
        if found.end() < len(arguments):
            self._state = "after"
        return str(json.loads(f'"{found[0]}"'))


class _Function(Function):
    neutral: ClassVar[Neutral] = _NEUTRAL
    type: Literal["function"]


class _InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(Body):
    """A tool that takes one text."""

    neutral: ClassVar[Neutral] = _NEUTRAL
    type: Literal["custom"]
    name: str
    description: str = ""
    format: _InputFormat = _InputFormat()

    def as_tool(self) -> Tool:
        form = self.format
        rule = form.definition and f"The input must match this {form.syntax} grammar:\n{form.definition}"
        return Tool(self.name, _paragraphs(self.description, rule), write_json(_INPUT_SCHEMA))


class _Namespace(Body):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: Items[Annotated[_Function | _Custom, by_type(_Function, _Custom)]] = Field(max_length=MAX_TOOLS)


class _Hosted(Body):
    """One of OpenAI's own tools, which only its models know. Its settings are left out with it."""

    model_config = ConfigDict(extra="ignore")
    type: Literal[
        "apply_patch",
        "code_interpreter",
        "computer",
        "computer_use_preview",
        "file_search",
        "image_generation",
        "local_shell",
        "mcp",
        "programmatic_tool_calling",
        "shell",
        "tool_search",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]


def _checked_choice(value: object) -> object:
    match value:
        case "auto" | "none" | "required":
            return value
        case {"type": "function" | "custom", "name": str(), **rest} if not rest:
            return value
        case {"type": str(kind)} if kind not in ("function", "custom"):
            raise ValueError(f"cannot require {kind[:64]!r}: the server has only function and custom tools")
    raise ValueError('must be "auto", "none", "required" or {"type": "function", "name": NAME}')


_AnyTool = _Function | _Custom | _Namespace | _Hosted
Tools = Annotated[
    Items[Annotated[_AnyTool, by_type(_Function, _Custom, _Namespace, _Hosted)]], Field(max_length=MAX_TOOLS)
]
ToolChoice = Annotated[Any, BeforeValidator(_checked_choice, Literal["auto", "none", "required"] | Json)]


@dataclass(frozen=True)
class Callee:
    """A tool as the caller knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class Toolbox:
    def __init__(self, tools: Sequence[_AnyTool]) -> None:
        self.functions: list[Tool] = []
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        self.field_names: dict[str, str] = {}
        self._omitted = [*dict.fromkeys(tool.type for tool in tools if isinstance(tool, _Hosted))]
        self._unenforced: list[str] = []
        self.echoed = [_echoed(tool) for tool in tools if not isinstance(tool, _Hosted)]
        for field, space, tool in _callable(tools):
            own, namespace = tool.as_tool(), space.name if space else ""
            name = function_name(namespace, own.name)
            description = _paragraphs(space.description if space else "", own.description)
            self.field_names[f"chat.tools[{len(self.functions)}]"] = field
            self.functions.append(Tool(name, description, own.parameters_json_schema, own.strict))
            self.callees[name] = Callee(own.name, namespace, isinstance(tool, _Custom))
            if isinstance(tool, _Custom) and tool.format.definition:
                self._unenforced.append(name)

    def choice(self, given: Any) -> ToolMode | str:
        if given == "required" and self._omitted and not self.functions:
            raise InvalidRequestError("tool_choice", f"requires {self._omitted[0]}, which the server lacks")
        return ToolMode[given.upper()] if isinstance(given, str) else given["name"]

    def notes(self) -> Json:
        """For the `tokenwire` object."""
        named = {"omitted_tools": self._omitted, "unenforced_formats": self._unenforced}
        return {key: names for key, names in named.items() if names}


def _callable(tools: Sequence[_AnyTool]) -> Iterator[tuple[str, _Namespace | None, _Function | _Custom]]:
    for index, tool in enumerate(tools):
        if isinstance(tool, _Namespace):
            yield from ((f"tools[{index}].tools[{n}]", tool, inner) for n, inner in enumerate(tool.tools))
        elif not isinstance(tool, _Hosted):
            yield f"tools[{index}]", None, tool


def _echoed(tool: _Function | _Custom | _Namespace) -> Json:
    if isinstance(tool, _Namespace):
        return tool.set_values("type", "name", "description") | {"tools": [*map(_echoed, tool.tools)]}
    return tool.model_dump(exclude_none=True, exclude_unset=isinstance(tool, _Custom))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
