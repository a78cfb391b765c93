"""Prevents control token injection: one that is typed inside a chat message is encoded as plain text.

Each one gets a mark after its first character. The rendered chat is then cut at the marks and tokenized in
pieces, so the tokenizer never sees the token whole. transformers' own switch for this is silently ignored
by the older versions that we support.
"""

import secrets
from collections import Counter
from collections.abc import Callable

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_TYPED_CONTROL_TOKENS, check_size
from tokenwire_server.prompts.chat import Rendered
from tokenwire_server.prompts.vocabulary import Vocabulary

# A piece is tokenized after this, so that it does not get the space that starts a text.
_ANCHOR = "\n"


def new_mark() -> str:
    """A random marker. It is all digits, which no template filter changes, and no caller can guess it."""
    return str(10**20 + secrets.randbits(64))


class ControlTokens:
    def __init__(
        self,
        vocabulary: Vocabulary,
        unknown_id: int | None,
        encode: Callable[[str], list[int]],
        sample_chat: str,
    ) -> None:
        """Control tokens are the special ones, and the added tokens that occur in `sample_chat`."""
        self._encode = encode
        self._anchor_ids = encode(_ANCHOR)
        self._unknown_id = unknown_id
        ids = vocabulary.special_ids | vocabulary.added_ids.intersection(encode(sample_chat))
        texts = {i: vocabulary.bytes_of(i).decode(errors="replace").strip() for i in ids if i in vocabulary}
        # A lone character that was named as a pad token is ordinary text.
        self._texts = {token_id: text for token_id, text in texts.items() if len(text) > 1}

    def mark(self, chat: Chat, mark: str) -> Chat:
        joined = "\0".join(chat.texts())
        typed = [text for text in self._texts.values() if text in joined]
        check_size("chat", sum(map(joined.count, typed)), MAX_TYPED_CONTROL_TOKENS, "control tokens as text")

        def marked(content: str) -> str:
            for text in typed:
                for _ in range(2):  # the second pass finds those that overlapped one of the first
                    content = content.replace(text, text[0] + mark + text[1:])
            return content

        return chat.edited(marked) if typed else chat

    def encode(self, rendered: Rendered, mark: str) -> list[int]:
        first, *others = rendered.text.split(mark)
        token_ids = self._encode(first)
        for piece in others:
            anchored, count = self._encode(_ANCHOR + piece), len(self._anchor_ids)
            token_ids += anchored[count:] if anchored[:count] == self._anchor_ids else self._encode(piece)
        # A template that edits a message, or a tokenizer that normalizes, can assemble a control token.
        for token_id, count in Counter(filter(self._texts.__contains__, token_ids)).items():
            if token_id != self._unknown_id and count > rendered.frame.count(self._texts[token_id]):
                raise InvalidRequestError("chat", f"has text that would become the control token {token_id}")
        return token_ids
