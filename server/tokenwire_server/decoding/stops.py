"""Matches stop strings in streamed text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import regex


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


@dataclass(frozen=True)
class Preamble:
    """What may come before a reply's answer, as the reply parser's patterns."""

    opening: str  # the tag that opens a thought
    closing: str
    answer_opening: str  # in a reply made of channels; otherwise ""
    starts_in_thought: bool


class AnswerStopScanner(StopScanner):
    """Lets a separated thought and its framing pass, and looks for stop strings from the answer on.

    Stops are cut before the reply parser sees the text, so this cannot ask the parser where the answer is.
    """

    def __init__(self, stops: Sequence[str], preamble: Preamble) -> None:
        super().__init__(stops)
        self._start = regex.compile(f"(?P<thought>{preamble.opening})|{preamble.answer_opening or '(?!)'}")
        self._closing = regex.compile(preamble.closing)
        self._has_channels = bool(preamble.answer_opening)
        self._in_thought, self._in_answer = preamble.starts_in_thought, False
        self._undecided = ""

    def feed(self, text: str, shown: bool = True) -> str:
        if self._in_answer:
            return super().feed(text, shown)
        if not shown:  # a special token that a stop names ends a thought too, as a stop token does
            held = self._pass_preamble(is_final=True) if self._undecided else ""
            return held if self.matched is not None else held + super().feed(text, shown)
        self._undecided += text
        return self._pass_preamble(is_final=False)

    def flush(self) -> str:
        held = "" if self._in_answer or self.matched is not None else self._pass_preamble(is_final=True)
        return held + super().flush()

    def _pass_preamble(self, is_final: bool) -> str:
        passed = ""
        while not self._in_answer:
            find = self._closing.search if self._in_thought else self._start.match
            found = find(self._undecided, partial=not is_final)
            if found and not is_final and found.end() == len(self._undecided):  # the match may still grow
                return passed + self._take(found.start())
            if found:
                passed += self._take(found.end())
                opens = not self._in_thought and found["thought"] is not None
                self._in_answer = not (opens or (self._in_thought and self._has_channels))
                self._in_thought = opens
            elif self._in_thought:
                return passed + self._take(len(self._undecided))
            else:
                self._in_answer = True
        return passed + super().feed(self._take(len(self._undecided)))

    def _take(self, count: int) -> str:
        text, self._undecided = self._undecided[:count], self._undecided[count:]
        return text
