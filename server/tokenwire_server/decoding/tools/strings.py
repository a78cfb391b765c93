"""Keeps a tag inside a call's JSON string from ending the call.

A pattern could tell only by going back over the whole line at each tag, which is quadratic.
"""

import re

_HIDDEN = "\ud800"  # no decoded text has a lone surrogate


class StringGuard:
    """Follows a reply's quotes, and hides the first letter of the closing tag while a string is open."""

    def __init__(self, letter: str) -> None:
        """`letter` is the closing tag's first character. If it is empty, no text is changed."""
        self._letter = letter
        self._in_string = self._escaped = False

    def pieces(self, text: str) -> list[str]:
        """The text, cut before each such letter."""
        return [*filter(None, re.split(f"(?={re.escape(self._letter)})", text) if self._letter else [text])]

    def guarded(self, piece: str, in_call: bool) -> str:
        if not self._letter:
            return piece
        hidden = in_call and self._in_string and piece.startswith(self._letter)
        for letter in piece:
            if letter == "\n":  # a JSON string never spans lines
                self._in_string = False
            elif letter == '"' and not self._escaped:
                self._in_string = not self._in_string
            self._escaped = self._in_string and not self._escaped and letter == "\\"
        return _HIDDEN + piece[1:] if hidden else piece

    def restored(self, text: str) -> str:
        return text.replace(_HIDDEN, self._letter)
