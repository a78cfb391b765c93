"""A reply or a gold message as the text that exact match compares and a user's metric gets."""

import json
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

_THOUGHT_END = "</think>"


def answer_in(message: str | dict[str, Any], ends: Sequence[str] = ()) -> str:
    """The message without thinking or outer whitespace, with its accents composed.

    One of `ends` at its end goes too: data sets often hold the end token's text, and replies never.
    """
    text = normalize("NFC", as_text(message).rpartition(_THOUGHT_END)[2].strip())
    return min((text.removesuffix(end).rstrip() for end in ("", *ends)), key=len)


def as_text(message: str | dict[str, Any]) -> str:
    """A message's text, followed by its calls in one spelling."""
    if isinstance(message, str):
        return message.strip()
    calls = [call.get("function") or call for call in message.get("tool_calls", ())]
    if isinstance(content := message.get("content", ""), list):
        content = "".join(part if isinstance(part, str) else "[image] " for part in content)
    return "\n".join([content.strip(), *map(_call_text, calls)]).strip()


def _call_text(call: dict[str, Any]) -> str:
    arguments = call.get("arguments_json") or call.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return f"{call['name']}({json.dumps(_unpadded(arguments), ensure_ascii=False, sort_keys=True)})"


def _unpadded(value: Any) -> Any:
    """Arguments without what Arrow does to them: null for other rows' keys, and 1.0 for 1 among floats."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [*map(_unpadded, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value
