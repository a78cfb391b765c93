"""Converts a chat's messages and options to protobuf. Tools and calls may be flat or nested as OpenAI's."""

import base64
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenwire._results import ToolCall
from tokenwire._wire.values import as_bool, as_choice, as_json, as_list, as_schema, as_text, wrong_type
from tokenwire.v1 import inference_pb2 as pb

_ROLES = {
    "system": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
_REASONING_KEYS = ("reasoning", "reasoning_content")


def as_message(name: str, value: object) -> pb.Message:
    says_more = isinstance(value, Mapping) and any(map(value.get, ["tool_calls", *_REASONING_KEYS]))
    needed = ["role"] if says_more else ["role", "content"]
    optional = ["content", "tool_calls", "tool_call_id", "name", *_REASONING_KEYS]
    entry = _checked_mapping(name, value, needed, optional)
    content = entry.get("content", "")
    has_parts = isinstance(content, list | tuple)
    return pb.Message(
        role=as_choice(f"{name}.role", entry["role"], _ROLES),
        content="" if has_parts else as_text(f"{name}.content", content),
        parts=as_list(f"{name}.content", content, _as_part) if has_parts else (),
        tool_calls=as_list(f"{name}.tool_calls", entry.get("tool_calls", ()), _as_call),
        tool_call_id=as_text(f"{name}.tool_call_id", entry.get("tool_call_id", "")),
        reasoning=_reasoning(name, entry),
        name=as_text(f"{name}.name", entry.get("name", "")),
    )


def _as_part(name: str, value: object) -> pb.Part:
    """A text, an image's bytes or path, or a part as OpenAI writes it. A string never names a file."""
    if isinstance(value, str):
        return pb.Part(text=as_text(name, value))
    if isinstance(value, bytes | bytearray | memoryview):
        return pb.Part(image=bytes(value))
    if isinstance(value, os.PathLike):
        return pb.Part(image=Path(value).read_bytes())
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a string, an image's bytes or Path, or a mapping", value)
    kind = as_choice(f"{name}.type", value.get("type"), {"text": "text", "image_url": "image_url"})
    content = _checked_mapping(name, value, ["type", kind], [])[kind]
    if kind == "text":
        return pb.Part(text=as_text(f"{name}.text", content))
    url = _checked_mapping(f"{name}.image_url", content, ["url"], [])["url"]
    return pb.Part(image=_read_data_url(f"{name}.image_url.url", url))


def _read_data_url(name: str, url: object) -> bytes:
    header, _, payload = as_text(name, url).partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise ValueError(f"{name} must be a data: URL in base64; nothing is fetched")
    try:
        return base64.b64decode(payload, validate=True)
    except ValueError:
        raise ValueError(f"{name} is not valid base64") from None


def _reasoning(name: str, entry: Mapping[str, Any]) -> str:
    # Some servers put the same text under both keys.
    texts = {as_text(f"{name}.{key}", entry.get(key, "")) for key in _REASONING_KEYS} - {""}
    if len(texts) > 1:
        raise ValueError(f"{name} has a 'reasoning' and a 'reasoning_content' that differ; give one")
    return "".join(texts)


def set_chat_option(
    request: pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest | pb.ClassifyInput,
    name: str,
    value: object,
) -> None:
    if not request.HasField("chat"):
        raise TypeError(f"{name} needs a chat, so pass messages=")
    chat = request.chat
    if name == "tools":
        chat.tools.extend(as_list(name, value, _as_tool))
    elif name == "tool_choice":
        chat.tool_choice.CopyFrom(_as_tool_choice(name, value))
    elif name == "reasoning_effort":
        chat.reasoning_effort = as_text(name, value)
    elif name == "chat_template_kwargs":
        chat.template_kwargs_json = as_json(name, value)
    else:
        setattr(chat, name, as_bool(name, value))


def _as_tool_choice(name: str, value: object) -> pb.ToolChoice:
    if isinstance(value, Mapping):
        entry = _checked_mapping(name, _flattened(value), ["name"], [])
        return pb.ToolChoice(name=as_text(f"{name}.name", entry["name"]))
    text = as_text(name, value)
    return pb.ToolChoice(mode=_TOOL_MODES[text]) if text in _TOOL_MODES else pb.ToolChoice(name=text)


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
