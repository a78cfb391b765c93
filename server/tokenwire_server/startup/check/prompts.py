"""The part of --check that compares the server's chat prompts with those of `apply_chat_template`."""

from contextlib import suppress
from typing import Any

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import RequestError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.prompts.encoder import PromptEncoder

_QUESTION = Message("user", "Why does bread rise?")
_CHATS = {
    "one turn": [_QUESTION],
    "a system message": [Message("system", "Be brief."), Message("user", "Où est ma commande ? 📦")],
    "several turns": [_QUESTION, Message("assistant", "Yeast makes gas."), Message("user", "And cake?")],
}
_SHOWN_TOKENS = 6


def compare_prompts(encoder: PromptEncoder, metadata: ModelMetadata, config: Config) -> tuple[str, bool]:
    """A line for the report, and whether the token ids agree on each chat that transformers renders whole."""
    if not encoder.template.exists:
        return "there is no chat template to compare with", True
    tokenizer, origins = metadata.tokenizer, metadata.generation.origins
    # Where the tokenizer came with a template, and no processor did, transformers chooses it by itself.
    is_tokenizers = tokenizer.chat_template and origins.chat_template == origins.tokenizer
    is_tokenizers = is_tokenizers and not metadata.generation.image_template
    template = config.chat_template or (None if is_tokenizers else metadata.generation.chat_template)
    skipped = []
    for title, messages in _CHATS.items():
        expected = _reference(tokenizer, template, _with_system_prompt(messages, config.system_prompt))
        if expected is None:
            skipped.append(title)
            continue
        try:
            ours = encoder.encode(Chat(messages))
        except RequestError as error:
            return f"with {title}, the server refuses what apply_chat_template renders: {error}", False
        if ours != expected:
            pairs = zip([*ours, None], [*expected, None], strict=False)
            at = next(index for index, (left, right) in enumerate(pairs) if left != right)
            shown = [
                tokenizer.convert_ids_to_tokens(ids[at : at + _SHOWN_TOKENS]) for ids in (ours, expected)
            ]
            return (
                f"with {title}, from token {at} the server has {shown[0]} and apply_chat_template {shown[1]}",
                False,
            )
    line = f"{len(_CHATS) - len(skipped)} of {len(_CHATS)} equal apply_chat_template's, token for token"
    return f"{line}; it refuses or drops text with {', '.join(skipped)}" if skipped else line, True


def _with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    if not system_prompt:
        return messages
    system = [system_prompt, *(message.content for message in messages if message.role == "system")]
    return [Message("system", "\n\n".join(system)), *(m for m in messages if m.role != "system")]


def _reference(tokenizer: Any, template: str | None, messages: list[Message]) -> list[int] | None:
    """transformers' token ids, with content as a string or else as parts. None if both lose a message."""
    options = {"chat_template": template, "add_generation_prompt": True}
    for as_parts in (False, True):
        chat = [
            {"role": m.role, "content": [{"type": "text", "text": m.content}] if as_parts else m.content}
            for m in messages
        ]
        with suppress(Exception):  # a template can raise anything
            text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
            if all(message.content.strip() in text for message in messages):
                return list(tokenizer.apply_chat_template(chat, return_dict=True, **options)["input_ids"])
    return None
