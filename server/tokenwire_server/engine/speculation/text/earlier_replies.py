"""Guesses from earlier replies: the token that usually followed the same context.

The contexts are n-grams, and a reply's place in its format. An n-gram cannot see past a value that differs in
each reply, so the place is told by landmarks: the latest tokens that nearly always have the same successor,
as a JSON key has.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenwire_server.engine.speculation.text.tally import Tally

_LONGEST_NGRAM = 8
_LANDMARKS = 3
_LANDMARK_HITS, _LANDMARK_RATE = 3, 0.6
# For each of `keys`, the misses that its record starts with. A short context is more often right by luck.
_DOUBTS = (2.0, 1.0, 0.6, 0.3, 0.6)


class Usual(NamedTuple):
    token_id: int
    chance: float  # by the context's own record
    is_repeated: bool  # whether the token has followed it more than once


class ReplyContext(NamedTuple):
    scope: int
    recent: tuple[int, ...]
    landmarks: tuple[int, ...]
    keys: tuple[int, ...]  # in the tally. The first is that of the last token alone

    @classmethod
    def of(cls, scope: int, token_ids: Sequence[int], landmarks: tuple[int, ...] = ()) -> Self:
        recent = tuple(token_ids[-_LONGEST_NGRAM:])
        keys = (
            hash((scope, recent[-1:])),
            hash((scope, recent[-2:])),
            hash((scope, recent[-4:])),
            hash((scope, recent)),
            hash((scope, landmarks, recent[-1])),
        )
        return cls(scope, recent, landmarks, keys)

    def usual(self, tally: Tally) -> Usual | None:
        """The outcome of the context with the best record."""
        best = None
        for key, doubt in zip(self.keys, _DOUBTS, strict=True):
            if found := tally.get(key):
                token_id, hits, seen = found
                chance = hits / (seen + doubt)
                if not best or chance > best.chance:
                    best = Usual(token_id, chance, hits > 1)
        return best

    def after(self, token_id: int, tally: Tally) -> Self:
        scope, recent, landmarks, keys = self
        successor, hits, seen = tally.get(keys[0]) or (-1, 0.0, 0.0)
        if successor == token_id and hits >= max(_LANDMARK_HITS, _LANDMARK_RATE * seen):
            landmarks = (*landmarks[1 - _LANDMARKS :], recent[-1])
        return self.of(scope, (*recent, token_id), landmarks)
