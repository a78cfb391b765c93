"""Prompt lookup (n-gram speculation): drafts the tokens that followed the sequence's last few tokens before.

Each new token updates the acceptance rate, whether or not a draft was computed for it. So a text that does
not repeat itself costs no arithmetic, and one that starts to is noticed at once.
"""

import sys
from collections.abc import Iterable, Sequence

# By the length of the matched n-gram, the acceptance rate that a sequence starts with.
_FIRST_CHANCES = {2: 0.2, 4: 0.4, 8: 0.7}
_LEARNING_RATE = 0.2
# The cap on acceptance rates, since no text repeats itself for ever.
BEST_CHANCE = 0.97
MAX_DRAFT_TOKENS = 11
# About how many rows of arithmetic take as long as reading the weights once. More cores only raise it.
_ROWS_PER_READ = 4


def least_useful_chance(rows: int) -> float:
    """What one more row costs in a step of `rows`, as a fraction of what a token costs there."""
    return rows / (_ROWS_PER_READ + rows)


def _spell(token_ids: Iterable[int]) -> str:
    """One character a token, so that `str.rfind` does the searching."""
    return "".join([chr(token_id % sys.maxunicode) for token_id in token_ids])


class PromptLookup:
    def __init__(self, token_ids: Iterable[int]) -> None:
        self._text = _spell(token_ids)
        self._chances = dict(_FIRST_CHANCES)
        self._search()

    @property
    def has_match(self) -> bool:
        return bool(self._matched)

    def follow(self, token_ids: Sequence[int]) -> None:
        """Catch up with the sequence. After a long gap, only the last tokens update the acceptance rates."""
        if len(token_ids) - len(self._text) > 1 + MAX_DRAFT_TOKENS:
            self._text += _spell(token_ids[len(self._text) : -1 - MAX_DRAFT_TOKENS])
            self._search()
        for token_id in token_ids[len(self._text) :]:
            self.append(token_id)

    def append(self, token_id: int) -> None:
        self._text += (letter := chr(token_id % sys.maxunicode))
        if matched := self._matched:
            outcome = BEST_CHANCE if self._text[self._source] == letter else 0
            self._chances[matched] += _LEARNING_RATE * (outcome - self._chances[matched])
        self._search()

    def draft(self, most: int, least_chance: float) -> list[int]:
        """The next tokens, for as long as the chance that all are right stays above `least_chance`."""
        draft: list[int] = []
        chance, size = 1.0, self._matched
        for length in range(size, size + min(most, MAX_DRAFT_TOKENS)) if size else ():
            size = length if length in self._chances else size  # the match grows with the draft
            if (chance := chance * self._chances[size]) <= least_chance:
                break
            # A match near the end of the text continues into the draft itself, so the index wraps.
            draft.append(ord(self._text[self._source + len(draft) % (len(self._text) - self._source)]))
        return draft

    def _search(self) -> None:
        """Find the latest earlier occurrence of the longest suffix. The draft starts with what followed."""
        self._matched = self._source = 0
        for size in self._chances:
            if (found := self._text.rfind(self._text[-size:], 0, -1)) < 0:
                break
            self._matched, self._source = size, found + size
