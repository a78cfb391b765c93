"""Reads a conversation as data sets write it, into the messages that the client takes."""

import json
import re
import reprlib
from typing import Any

Messages = list[dict[str, Any]]

_KEYS = {"from": "role", "value": "content", "thinking": "reasoning"}
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
# One object alone is a message only as a reply, since extracted JSON can have a `role` too.
_MESSAGES_START = re.compile(
    r"""\s*(\[\s*\{\s*['"]role|\{\s*['"]role['"]\s*:\s*['"]assistant"""
    r"""|\[?\s*\{\s*['"]from['"]\s*:\s*['"](human|gpt|system))['"]"""
)
_CONTENT_FIRST = re.compile(r"""\s*\[\s*\{\s*['"]content['"]""")


def parsed(name: str, value: Any) -> Any:
    """A list or a mapping, which a CSV cell and some data sets hold as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is text, and not valid JSON; write it with json.dumps") from None


def text_or_messages(name: str, value: Any) -> str | Messages:
    if isinstance(value, str) and not (_MESSAGES_START.match(value) or _CONTENT_FIRST.match(value)):
        return value
    return messages_of(name, value, "text or a list of messages")


def messages_of(name: str, value: Any, wanted: str = "a list of messages") -> Messages:
    value = parsed(name, value)
    entries = [value] if isinstance(value, dict) else value  # LLaMA-Factory's `chosen` is one message
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
    messages = [_message(entry) for entry in entries]
    if entries[-1].get("weight") == 0 and messages[-1]["role"] == "assistant":
        raise ValueError(f"the last of its {name} has weight 0, so it is no reply to expect; remove it")
    return messages


def _message(entry: dict[str, Any]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    for key, value in entry.items():
        # `datasets` fills the keys that only some messages have with null. A weight is for the trainer.
        if value is None or key == "weight":
            continue
        if (name := _KEYS.get(key, key)) in message and message[name] != value:
            raise ValueError(f"a message has two values for its {name}")
        message[name] = value
    if not isinstance(role := message.get("role"), str):
        raise ValueError(f"a message needs a role and a content, and one has {reprlib.repr([*entry])[1:-1]}")
    if "from" in entry:  # ShareGPT has no rules, and sets write `Human` or `GPT`
        role = role.strip().lower()
    if role == "function_call":
        calls = parsed("a function_call", message.pop("content", None))
        return message | {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    message["role"] = _ROLES.get(role, role)
    return message
