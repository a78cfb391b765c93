"""Tokenizes a caller's input, and truncates it to fit the context."""

from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError
from tokenwire_server.api.limits import check_size
from tokenwire_server.api.request import Input, TokenIds, Truncation
from tokenwire_server.config.settings import PROMPT_PLACEHOLDER, Config
from tokenwire_server.prompts.chat.template import ChatTemplate, Rendered
from tokenwire_server.prompts.chat.with_reply import render_answered
from tokenwire_server.prompts.control_tokens import ControlTokens, control_ids, encode_continuation
from tokenwire_server.prompts.image_placeholders import (
    check_image_tokens,
    image_token_ids,
    with_images_expanded,
)
from tokenwire_server.prompts.texts import TextEncoder
from tokenwire_server.prompts.vocabulary import Vocabulary, encoder_of


def field_of(source: Input) -> str:
    return "prompt" if isinstance(source, str) else "chat" if isinstance(source, Chat) else "token_ids"


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        config: Config,
        context_tokens: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._encode = encoder_of(tokenizer)
        self._vocabulary = vocabulary
        self.template = template
        self.texts = TextEncoder(tokenizer)
        self._wrapper = config.prompt_template
        self._prompt_as_chat = config.prompt_as_chat
        # Tokenizing costs hundreds of bytes of memory for each byte, so sizes are checked before it.
        self.max_bytes = min(max(2**18, 16 * context_tokens), 2**23)
        self.max_token_ids = max(2**16, 2 * context_tokens)

        # The tokens that this tokenizer puts around any text, such as Llama's BOS and T5's EOS.
        bare, framed = self._encode("a", framed=False), self._encode("a", framed=True)
        start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        encode_bare = partial(self._encode, framed=False)
        # A call's tag is a control token only in a chat with tools. Elsewhere people type it on purpose.
        reply_ids = set(encode_bare(template.reply_tags)) - set(encode_bare(template.turn_frame()))
        reply_ids -= vocabulary.end_ids
        self._control_ids = {
            tools: control_ids(vocabulary, template, encode_bare, tools).union(self._opening, self._closing)
            for tools in (False, True)
        }
        self._control_tokens = lru_cache(8)(
            partial(ControlTokens, vocabulary, tokenizer.unk_token_id, encode_bare, reply_ids=reply_ids)
        )
        self.encode_continuation = partial(encode_continuation, encode_bare)

    def checked(self, source: Input) -> Input:
        """The input after its size checks and validation. The other methods take only such input."""
        if isinstance(source, Chat):
            return source.checked(self.max_bytes)
        if isinstance(source, TokenIds):
            check_size("token_ids", len(source.ids), self.max_token_ids, "ids", ContextLengthError)
        else:
            check_size("prompt", len(source.encode()), self.max_bytes, "bytes", ContextLengthError)
        return source

    def encode(self, source: Input) -> list[int]:
        field = field_of(source)
        if isinstance(source, TokenIds):
            token_ids = list(source.ids)
        elif isinstance(source, Chat):
            token_ids = self._encode_chat(source) if source.messages else []
        else:
            token_ids = self._encode_prompt(source) if source else []
        if not token_ids:
            raise InvalidRequestError(field, "is empty: it has 0 tokens, and at least 1 is needed")
        self._vocabulary.check(field, token_ids)
        return token_ids

    def encode_bare(self, text: str) -> list[int]:
        """The ids of the text alone, for a caller that joins them into a prompt itself."""
        self.checked(text)
        token_ids = self._encode(text, framed=False)
        self._vocabulary.check("prompt", token_ids)
        return token_ids

    def encode_answered(self, source: str | Chat, reply: str | Message, open_ended: bool) -> list[int]:
        """A prompt and its reply tokenized together, as a trainer does. Only a chat takes a message."""
        if isinstance(source, str) and not self._prompt_as_chat:
            assert isinstance(reply, str)
            text = self._wrapped(source) + reply
            if not (open_ended or text.endswith(self.template.end_token)):
                text += self.template.end_token
            return self._unclosed(self._with_one_opening(self._encode(text, framed=True)), open_ended)
        chat = Chat([Message("user", source)]) if isinstance(source, str) else source
        earlier, last = chat.messages, Message("assistant", reply) if isinstance(reply, str) else reply
        if chat.continue_final_message:
            *earlier, begun = earlier
            *parts, end = begun.parts or [begun.content]
            last = begun.with_parts([*parts, f"{end}{last.text}"])
        whole = replace(chat, messages=[*earlier, last], continue_final_message=open_ended, is_finished=True)
        wrapper = self._wrapper if isinstance(source, str) else None
        token_ids = self._encode_chat(whole, wrapper, answered=not chat.continue_final_message)
        if self.template.exists:
            return token_ids
        ending = [] if open_ended else self._encode(self.template.end_token, framed=False)
        return self._unclosed(token_ids, True) + ending

    def encode_target(self, reply: str, open_ended: bool) -> list[int]:
        """A reply as the labels of an encoder-decoder model."""
        token_ids = list(self._tokenizer(text_target=reply, verbose=False)["input_ids"])
        return self._unclosed(token_ids, open_ended)

    def _unclosed(self, token_ids: list[int], open_ended: bool) -> list[int]:
        """The ids without the tokenizer's closing tokens, such as EOS, if the text is `open_ended`."""
        return token_ids[: len(token_ids) - len(self._closing)] if open_ended else token_ids

    def _wrapped(self, prompt: str) -> str:
        return self._wrapper.replace(PROMPT_PLACEHOLDER, prompt) if self._wrapper else prompt

    def truncate(self, source: Input, token_ids: list[int], budget: int, mode: Truncation) -> list[int]:
        """Truncate to `budget` tokens. The result is longer if the parts that must stay do not fit."""
        if isinstance(source, Chat):
            return self._drop_oldest_turns(source, budget)
        if isinstance(source, str) and (self._wrapper or self._prompt_as_chat):
            return self._cut_inside_wrapper(source, budget, mode)
        opening = self._opening or [self._tokenizer.bos_token_id]
        head = len(opening) if token_ids[: len(opening)] == opening else 0
        tail = len(self._closing) if token_ids[len(token_ids) - len(self._closing) :] == self._closing else 0
        end = len(token_ids) - tail
        body = token_ids[head:end]
        count = max(1, budget - head - tail)
        kept = body[:count] if mode is Truncation.KEEP_START else body[-count:]
        return token_ids[:head] + kept + token_ids[end:]

    def _drop_oldest_turns(self, chat: Chat, budget: int) -> list[int]:
        turn_starts = [index for index, message in enumerate(chat.messages) if message.role == "user"] or [0]

        def encode_from(start: int) -> list[int]:
            kept = [m for index, m in enumerate(chat.messages) if index >= start or m.role == "system"]
            return self._encode_chat(replace(chat, messages=kept))

        first = bisect_left(turn_starts[:-1], True, key=lambda start: len(encode_from(start)) <= budget)
        return encode_from(turn_starts[first])

    def _cut_inside_wrapper(self, prompt: str, budget: int, mode: Truncation) -> list[int]:
        """Truncate only the caller's text, since the template around it is what makes the model answer."""

        def encode_part(length: int) -> list[int]:
            return self._encode_prompt(prompt[:length] if mode is Truncation.KEEP_START else prompt[-length:])

        # Doubling first keeps the cost near the budget's, however long the prompt is.
        bound = 1
        while bound < len(prompt) and len(encode_part(bound)) <= budget:
            bound *= 2
        too_long = bisect_left(range(bound), True, lo=1, key=lambda length: len(encode_part(length)) > budget)
        return encode_part(max(1, too_long - 1))

    def _encode_prompt(self, prompt: str) -> list[int]:
        if self._prompt_as_chat:
            return self._encode_chat(Chat([Message("user", prompt)]), self._wrapper)
        return self._with_one_opening(self._encode(self._wrapped(prompt), framed=True))

    def _encode_chat(self, chat: Chat, wrapper: str | None = None, answered: bool = False) -> list[int]:
        pictures = chat.images()

        def render(marked: Chat) -> Rendered:
            return with_images_expanded(self.template.render(marked, wrapper), pictures)

        # Only the caller's text is marked. The deployment's own text may use control tokens on purpose.
        ids = self._control_ids[chat.involves_tools] | image_token_ids(pictures, self._vocabulary)
        token_ids = self._control_tokens(ids).encode(
            chat, partial(render_answered, render) if answered else render
        )
        check_image_tokens(token_ids, pictures)
        if self.template.exists:  # a chat template writes its own special tokens
            return token_ids
        return self._with_one_opening([*self._opening, *token_ids, *self._closing])

    def _with_one_opening(self, token_ids: list[int]) -> list[int]:
        count = len(self._opening)
        if count and token_ids[count : 2 * count] == self._opening:  # the text brought its own start token
            return token_ids[count:]
        return token_ids
