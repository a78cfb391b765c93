"""Limits the nesting of a JSON reply, which a small model would deepen forever under a recursive schema."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Deeper than real data goes, and within what JSON parsers take by default.
MAX_DEPTH = 32
_QUOTE, _BACKSLASH = b'"\\'


def tokens_that_open_nothing(pieces: Sequence[bytes]) -> NDArray[np.bool_]:
    return np.array([b"{" not in piece and b"[" not in piece for piece in pieces])


class Depth:
    """Tracks one reply's JSON depth, and masks tokens that open a level at MAX_DEPTH.

    If the grammar allows nothing else, the limit gives way.
    """

    def __init__(self, pieces: Sequence[bytes], opens_nothing: NDArray[np.bool_]) -> None:
        self._pieces = pieces
        self._opens_nothing = opens_nothing
        self._levels = 0
        self._in_string = self._escaped = False

    def narrowed(self, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        if self._levels < MAX_DEPTH:
            return allowed
        shallow = allowed & self._opens_nothing
        return shallow if shallow.any() else allowed

    def advance(self, token_id: int) -> None:
        for byte in self._pieces[token_id]:
            if self._escaped:
                self._escaped = False
            elif byte == _QUOTE:
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = byte == _BACKSLASH
            else:
                self._levels += (byte in b"{[") - (byte in b"}]")
