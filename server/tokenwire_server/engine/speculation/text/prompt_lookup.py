"""Prompt lookup (n-gram speculation): what followed the sequence's last few tokens where they came before.

It searches bytes and not tokens, because a word is split otherwise after a quote than after a space.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenwire_server.prompts.vocabulary import Vocabulary

# The suffixes that are searched for, in tokens.
_NGRAMS = (1, 2, 4, 8)
_LONG_COPY = 4  # tokens; such a copy is followed without a search for a better one
# A long copy that was interrupted, as by a correction, is first looked for within this many bytes.
_RESUME_BYTES = 64
_WORD_BYTES = 24  # enough to decide the first token of a text


class PromptLookup(NamedTuple):
    vocabulary: Vocabulary
    text: bytes
    starts: str  # for each byte, the character numbered 1 + the id of the token that starts there, or else 0
    last_offsets: tuple[int, ...]  # of the last few tokens
    source: int  # the offset at which the copy goes on
    matched: int  # how many of the last tokens spell the bytes before `source`
    interrupted: int = 0  # the source of the last long copy

    @classmethod
    def of(cls, vocabulary: Vocabulary, token_ids: Sequence[int]) -> Self:
        spelled = {token_id: _spell(vocabulary, token_id) for token_id in set(token_ids)}
        pieces, starts = zip(*map(spelled.__getitem__, token_ids), strict=True)
        text = b"".join(pieces)
        offsets = tuple(len(text) - sum(map(len, pieces[-count:])) for count in range(_NGRAMS[-1], 0, -1))
        return cls(vocabulary, text, "".join(starts), offsets, *_search(text, offsets, 0, 0))

    def guess(self) -> int | None:
        if not self.matched:
            return None
        if start := ord(self.starts[self.source]):
            return start - 1
        return self.vocabulary.first_token_of(self.text[self.source : self.source + _WORD_BYTES])

    def after(self, token_id: int) -> Self:
        vocabulary, before, starts, offsets, source, matched, interrupted = self
        piece, start = _spell(vocabulary, token_id)
        text, offsets = before + piece, (*offsets[1:], len(before))
        if matched and text.startswith(piece, source):
            source, matched = source + len(piece), matched + 1
        elif interrupted and (found := before.find(piece, interrupted, interrupted + _RESUME_BYTES)) > 0:
            source, matched = found + len(piece), 1
        else:
            matched = 0
        if matched < _LONG_COPY:
            source, matched = _search(text, offsets, source, matched)
        interrupted = source if matched >= _LONG_COPY else interrupted
        return type(self)(vocabulary, text, starts + start, offsets, source, matched, interrupted)


def _spell(vocabulary: Vocabulary, token_id: int) -> tuple[bytes, str]:
    piece = (token_id in vocabulary and vocabulary.bytes_of(token_id)) or b"\0"
    return piece, chr(token_id % sys.maxunicode + 1).ljust(len(piece), "\0")


def _search(text: bytes, offsets: tuple[int, ...], source: int, matched: int) -> tuple[int, int]:
    """Move to the latest earlier occurrence of a longer suffix, if there is one."""
    for size in _NGRAMS:
        if size > matched:
            suffix = text[offsets[-size] :]
            if (found := text.rfind(suffix, 0, -1)) < 0:
                break
            if size == 1 and (word := text.rfind(b" " + suffix, 0, found + len(suffix))) >= 0:
                found = word + 1  # a copy more often starts with a word than inside one
            source, matched = found + len(suffix), size
    return source, matched
