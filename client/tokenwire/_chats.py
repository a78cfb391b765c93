"""Converts chat messages and tools to protobuf. Tools and calls may be flat or in OpenAI's nested form."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from tokenwire._results import ToolCall
from tokenwire._values import as_bool, as_choice, as_json, as_list, as_schema, as_text, wrong_type
from tokenwire.v1 import inference_pb2 as pb

_ROLES = {
    "system": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


def as_message(name: str, value: object) -> pb.Message:
    makes_calls = isinstance(value, Mapping) and value.get("tool_calls")
    needed = ["role"] if makes_calls else ["role", "content"]
    entry = _checked_mapping(name, value, needed, ["content", "tool_calls", "tool_call_id"])
    return pb.Message(
        role=as_choice(f"{name}.role", entry["role"], _ROLES),
        content=as_text(f"{name}.content", entry.get("content", "")),
        tool_calls=as_list(f"{name}.tool_calls", entry.get("tool_calls", ()), _as_call),
        tool_call_id=as_text(f"{name}.tool_call_id", entry.get("tool_call_id", "")),
    )


def set_tool_option(request: pb.GenerateRequest | pb.TokenizeRequest, name: str, value: object) -> None:
    if not request.HasField("chat"):
        raise TypeError(f"{name} needs a chat, so pass messages=")
    chat = request.chat
    if name == "tools":
        chat.tools.extend(as_list(name, value, _as_tool))
    elif name == "parallel_tool_calls":
        chat.parallel_tool_calls = as_bool(name, value)
    elif isinstance(value, Mapping):
        chat.tool_choice.name = as_text(
            f"{name}.name", _checked_mapping(name, _flattened(value), ["name"], [])["name"]
        )
    elif (text := as_text(name, value)) in _TOOL_MODES:
        chat.tool_choice.mode = _TOOL_MODES[text]
    else:
        chat.tool_choice.name = text


def _as_tool(name: str, value: object) -> pb.Tool:
    entry = _checked_mapping(name, _flattened(value), ["name"], ["description", "parameters", "strict"])
    return pb.Tool(
        name=as_text(f"{name}.name", entry["name"]),
        description=as_text(f"{name}.description", entry.get("description", "")),
        parameters_json_schema=as_schema(f"{name}.parameters", entry.get("parameters", "")),
        strict=as_bool(f"{name}.strict", entry.get("strict", False)),
    )


def _as_call(name: str, value: object) -> pb.ToolCall:
    value = asdict(value) if isinstance(value, ToolCall) else _flattened(value)
    key = "arguments_json" if isinstance(value, Mapping) and "arguments_json" in value else "arguments"
    entry = _checked_mapping(name, value, ["name"], ["id", key])
    return pb.ToolCall(
        id=as_text(f"{name}.id", entry.get("id", "")),
        name=as_text(f"{name}.name", entry["name"]),
        arguments_json=as_json(f"{name}.{key}", entry.get(key, "")),
    )


def _flattened(value: object) -> object:
    if not (isinstance(value, Mapping) and isinstance(function := value.get("function"), Mapping)):
        return value
    return {k: v for k, v in value.items() if k != "function" and (k, v) != ("type", "function")} | {
        **function
    }


def _checked_mapping(
    name: str, value: object, needed: Collection[str], optional: Collection[str]
) -> dict[str, Any]:
    """The mapping without its None values, after a check for missing and unknown keys."""
    wanted = " and ".join(map(repr, needed))
    if not isinstance(value, Mapping):
        raise wrong_type(name, f"a mapping with {wanted}", value)
    if any(value.get(key) is None for key in needed):
        raise ValueError(f"{name} must have {wanted}")
    known = list(dict.fromkeys([*needed, *optional]))
    if unknown := [key for key in value if key not in known]:
        raise ValueError(f"{name} has the key {unknown[0]!r}; it takes {', '.join(known)}")
    return {key: item for key, item in value.items() if item is not None}
