"""Finds out how a chat template takes a message's content: as a string, as a list of parts, or both."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenwire_server.api.image_inputs import Image
from tokenwire_server.prompts.forms.call_form import ID, NAME
from tokenwire_server.prompts.forms.probe import ANSWER

Run = Callable[..., str]  # takes messages, and apply_chat_template's keywords

_SECOND, _NO_TEXT = "tokenwiresecond", "tokenwirenotext"
_USER = {"role": "user", "content": "x"}
_CALL = {"id": ID, "type": "function", "function": {"name": NAME, "arguments": {}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


def describe_part(part: str | Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def needs_parts(run: Run) -> bool:
    """Whether the template shows content only as a list of parts, as some multimodal ones do."""
    string, parts = (_rendered(run, "user", content) for content in (ANSWER, [describe_part(ANSWER)]))
    return ANSWER not in string and ANSWER in parts


def joins_parts(run: Run, role: str) -> bool:
    """Whether the template writes each text part of this role's message. Many would print the list."""
    text = _rendered(run, role, [describe_part(ANSWER), describe_part(_SECOND) | {"note": _NO_TEXT}])
    return ANSWER in text and _SECOND in text and _NO_TEXT not in text


def shows_result_images(run: Run) -> bool:
    """Whether the template writes something for an image in a tool's result."""
    texts = [describe_part(ANSWER)]
    with_image = _rendered(run, "tool", [*texts, {"type": "image"}])
    return joins_parts(run, "tool") and with_image not in ("", _rendered(run, "tool", texts))


def _rendered(run: Run, role: str, content: Any) -> str:
    message = {"role": role, "content": content}
    chats = {
        "system": [message, _USER],
        "user": [message],
        "assistant": [_USER, message, _USER],
        "tool": [_USER, _CALLING, message | {"name": NAME, "tool_call_id": ID}],
    }
    with suppress(Exception):  # a template can raise anything
        return run(chats[role], add_generation_prompt=True)
    return ""
