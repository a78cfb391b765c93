"""Matches stop strings in streamed text."""

from collections.abc import Sequence
from itertools import compress


class StopScanner:
    """Finds stop strings, and holds text back while it could be the start of one.

    A match waits while one that starts earlier is still possible, so token boundaries never pick the winner.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._shown: list[bool] = []  # for each held character
        self.matched: str | None = None

    def feed(self, text: str, shown: bool = True) -> str:
        """Take more text and return what may go out. Text that is not `shown` only takes part in matches."""
        if not self._stops:
            return text if shown else ""
        self._held += text
        self._shown += [shown] * len(text)
        return self._scan(min(map(self._open_match, self._stops), default=len(self._held)))

    def flush(self) -> str:
        """Release the held text at the end of the reply."""
        return "" if self.matched is not None else self._scan(len(self._held))

    def _scan(self, undecided_from: int) -> str:
        matches = [(start, len(stop), stop) for stop in self._stops if (start := self._held.find(stop)) >= 0]
        if matches and min(matches)[0] <= undecided_from:
            start, _, self.matched = min(matches)
            return self._release(start)
        return self._release(undecided_from)

    def _open_match(self, stop: str) -> int:
        """Where the longest tail of the held text that begins `stop` starts."""
        start = self._held.find(stop[0], max(0, len(self._held) - len(stop) + 1))
        while start >= 0 and not stop.startswith(self._held[start:]):
            start = self._held.find(stop[0], start + 1)
        return start if start >= 0 else len(self._held)

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
