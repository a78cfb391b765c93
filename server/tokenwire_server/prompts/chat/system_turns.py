"""Where a chat's system text can go, for templates that take one system message or none."""

from collections.abc import Sequence
from itertools import takewhile

from tokenwire_server.api.conversation import Message


def opened_with(system_prompt: str | None, messages: Sequence[Message]) -> Sequence[Message]:
    if not system_prompt:
        return messages
    # Merge into one system message, because many templates take no second.
    leading = list(takewhile(lambda message: message.role == "system", messages))
    text = "\n\n".join([system_prompt, *(message.text for message in leading)])
    return [Message("system", text), *messages[len(leading) :]]


def merged(messages: Sequence[Message]) -> list[Message]:
    """Move all system text into one system message at the start."""
    system, rest = _split(messages)
    return [Message("system", system), *rest]


def folded(messages: Sequence[Message]) -> list[Message]:
    """Move all system text to the start of the first user turn."""
    system, rest = _split(messages)
    if not system and rest:
        return rest
    for index, message in enumerate(rest):
        if message.role == "user":
            first, *others = message.parts or [message.content]
            if isinstance(first, str):
                rest[index] = message.with_parts(["\n\n".join(filter(None, [system, first])), *others])
            else:
                rest[index] = message.with_parts([f"{system}\n\n", first, *others])
            return rest
    return [Message("user", system), *rest]


def _split(messages: Sequence[Message]) -> tuple[str, list[Message]]:
    system = "\n\n".join(filter(None, (message.text for message in messages if message.role == "system")))
    return system, [message for message in messages if message.role != "system"]
