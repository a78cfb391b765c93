"""Prevents control token injection: one that is typed inside a chat message is encoded as plain text.

Each one gets a mark after its first character. The rendered chat is then cut at the marks and tokenized in
pieces, so the tokenizer never sees the token whole. transformers' own switch for this is silently ignored
by the older versions that we support.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_TYPED_CONTROL_TOKENS, check_size, write_json
from tokenwire_server.prompts.chat.sanitizing import Sanitizer
from tokenwire_server.prompts.chat.template import ChatTemplate, Rendered
from tokenwire_server.prompts.vocabulary import Vocabulary

# Each piece is tokenized after this text, so that SentencePiece adds no leading space to it.
_ANCHOR = "\n"
# The tokenizer's names for the tokens that start and end a text, an image, a video or a sound.
_FRAMING = re.compile(r"([be]o[siav]|.*(image|video|audio|vision).*)_token")


def _new_mark() -> str:
    """A random marker. It is all digits, which no template filter changes, and no caller can guess it."""
    return str(10**20 + secrets.randbits(64))


def encode_continuation(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Tokenize a text that follows other text."""
    anchor, anchored = encode(_ANCHOR), encode(_ANCHOR + text)
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else encode(text)


def control_ids(
    vocabulary: Vocabulary, template: ChatTemplate, encode: Callable[[str], list[int]], with_tools: bool
) -> frozenset[int]:
    """The tokens that the template writes, the end tokens, and those that stand for an image or a sound.

    Any other special token is a word of the fine-tune's own, such as <EMAIL>, and training saw it whole.
    """
    # The source shows the branches that no sample takes, and the samples show tokens that it puts together.
    sources = (source.replace('\\"', '"') for source in template.sources)
    named = (str(text) for name, text in template.special_tokens.items() if _FRAMING.fullmatch(name))
    special = vocabulary.special_in("\n".join([*sources, *named, template.sample(with_tools=True)]))
    added = vocabulary.added_ids.intersection(encode(template.sample(with_tools)))
    return added.union(special.values(), vocabulary.end_ids & (vocabulary.special_ids | vocabulary.added_ids))


class ControlTokens:
    def __init__(
        self,
        vocabulary: Vocabulary,
        unknown_id: int | None,
        encode: Callable[[str], list[int]],
        ids: Collection[int],
        reply_ids: Collection[int],
    ) -> None:
        """The assistant's messages keep the `reply_ids`, so that the template can take a thought out."""
        self._reply_ids = reply_ids
        self._encode = encode
        self._unknown_id = unknown_id
        texts = {i: vocabulary.text_of(i).strip() for i in ids if i in vocabulary}
        # A lone character that was named as an end token is ordinary text.
        self._texts = {token_id: text for token_id, text in texts.items() if len(text) > 1}
        # Arguments and schemas are JSON, where a token such as Gemma's <|"|> has an escape.
        self._spellings = {
            spelling: i for i, text in self._texts.items() for spelling in (text, write_json(text)[1:-1])
        }
        self._sanitizer = Sanitizer(self._texts.values())

    def _marked(self, chat: Chat, mark: str) -> Chat:
        joined = "\0".join(chat.texts())
        typed = {text: token_id for text, token_id in self._spellings.items() if text in joined}
        check_size("chat", sum(map(joined.count, typed)), MAX_TYPED_CONTROL_TOKENS, "control tokens as text")

        def marked(content: str, kept: Collection[int] = ()) -> str:
            for text in (text for text, token_id in typed.items() if token_id not in kept):
                cut = 2 if text[0] == "\\" and len(text) > 2 else 1  # never inside an escape
                for _ in range(2):  # the second pass finds those that overlapped one of the first
                    content = content.replace(text, text[:cut] + mark + text[cut:])
            return content

        return chat.edited(marked, partial(marked, kept=self._reply_ids)) if typed else chat

    def encode(self, chat: Chat, render: Callable[[Chat], Rendered]) -> list[int]:
        marked = self._marked(chat, mark := _new_mark())
        rendered, sanitized = render(marked), self._sanitizer.sanitized(marked)
        # The frame keeps the caller's JSON, so tokens made from that show only against the sanitized chat.
        harmless = [render(sanitized).text] if sanitized.texts() != marked.texts() else []
        first, *others = rendered.text.split(mark)
        token_ids = self._encode(first)
        for piece in others:
            token_ids += encode_continuation(self._encode, piece)
        # A template that edits a message, or a tokenizer that normalizes, can assemble a control token.
        for token_id, count in Counter(filter(self._texts.__contains__, token_ids)).items():
            bounds = harmless if token_id in self._reply_ids else [*harmless, rendered.frame]
            if token_id != self._unknown_id and any(count > b.count(self._texts[token_id]) for b in bounds):
                raise InvalidRequestError("chat", f"has text that would become the control token {token_id}")
        return token_ids
