"""Messages to text through the model's chat template, without losing any of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from tokenwire_server.errors import InvalidRequestError
from tokenwire_server.request import Message

# A template's own message can quote the caller's text, and an error has to fit in gRPC metadata.
_MAX_QUOTED = 300


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, source: str | None, special_tokens: Mapping[str, Any], system_prompt: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._special_tokens = special_tokens
        self._system_prompt = system_prompt
        self.exists = source is not None

    def render(self, messages: Sequence[Message]) -> str:
        if self._system_prompt:
            # One system message, because many templates take no second.
            leading = list(takewhile(lambda message: message.role == "system", messages))
            text = "\n\n".join([self._system_prompt, *(message.content for message in leading)])
            messages = [Message("system", text), *messages[len(leading) :]]
        if not self.exists:
            lines = [f"{message.role.capitalize()}: {message.content}" for message in _fold_system(messages)]
            return "\n".join([*lines, "Assistant:"])
        if any(message.role == "system" for message in messages):
            try:
                return self._render_all(messages)
            except InvalidRequestError:
                messages = _fold_system(messages)
        return self._render_all(messages)

    def sample(self) -> str:
        """Chats with each role in them, as far as the template takes those."""
        turns = [Message("user", "x"), Message("assistant", "x"), Message("user", "x")]
        texts = []
        for messages in (turns[:1], turns, [Message("system", "x"), *turns]):
            with suppress(Exception):  # a request with such a chat will get the error
                texts.append(self.render(messages))
        return "\n".join(texts)

    def _render_all(self, messages: Sequence[Message]) -> str:
        # Templates skip roles that they do not expect. Markers show that; real text could occur by chance.
        markers = [Message(message.role, f"tokenwire{index}marker") for index, message in enumerate(messages)]
        probe = self._apply(markers)
        for marker in markers:
            if marker.content not in probe:
                raise InvalidRequestError(
                    "chat.messages", f"the model's chat template would leave out a {marker.role} message"
                )
        return self._apply(messages)

    def _apply(self, messages: Sequence[Message]) -> str:
        conversation = [{"role": message.role, "content": message.content} for message in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation,
                chat_template=self._source,
                add_generation_prompt=True,
                tokenize=False,
                **self._special_tokens,
            )
        except TemplateError as error:
            raise InvalidRequestError(
                "chat.messages", f"the model's chat template refused them: {str(error)[:_MAX_QUOTED]}"
            ) from None
        return text


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Move all system text to the start of the first user turn."""
    system = [message.content for message in messages if message.role == "system"]
    rest = [message for message in messages if message.role != "system"]
    if not system:
        return rest
    for index, message in enumerate(rest):
        if message.role == "user":
            rest[index] = Message("user", "\n\n".join(filter(None, [*system, message.content])))
            return rest
    return [Message("user", "\n\n".join(system)), *rest]
