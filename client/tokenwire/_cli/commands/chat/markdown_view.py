"""Draws Markdown on a terminal as it arrives.

Settled blocks are printed once and scroll away. Only the rest is redrawn, and at most a screen of it, since
the cursor cannot go back to a line that has left the screen.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import dropwhile

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax

from tokenwire._cli import terminal
from tokenwire._cli.commands.chat.markdown_blocks import MAX_UNSETTLED_CHARACTERS, parse, split_settled

SECONDS_BETWEEN_FRAMES = 0.05
_ASCII_MARKS = str.maketrans("•▌", "*|")

_Line = list[Segment]


def can_show_markdown() -> bool:
    return Console().is_interactive


@contextmanager
def markdown_block() -> Iterator[Callable[[str], None]]:
    """Yields a function that renders one reply's text as it streams in."""
    with Live(console=Console(), auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        view = _View(live)
        try:
            yield view.write
        finally:
            view.finish()


class _View:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._unsettled = ""
        self._starts_with_blank_line = False
        self._next_frame = 0.0

    def write(self, text: str) -> None:
        self._unsettled += _showable(text)
        may_settle = "\n" in text or len(self._unsettled) > MAX_UNSETTLED_CHARACTERS
        if may_settle and (split := split_settled(self._unsettled)):
            settled = self._lines(split.settled)
            self._unsettled, self._starts_with_blank_line = split.rest, split.blank_line_between
            self._draw_unsettled()
            self._live.console.print(SegmentLines(settled, new_lines=True))
        elif time.monotonic() >= self._next_frame:
            self._draw_unsettled()

    def finish(self) -> None:
        # Clear the live view and print the rest whole, since rich would crop a last frame.
        self._live.update(SegmentLines([]), refresh=True)
        self._live.console.print(SegmentLines(self._lines(self._unsettled), new_lines=True))

    def _draw_unsettled(self) -> None:
        room = max(1, self._live.console.height - 1)
        self._live.update(SegmentLines(self._lines(self._unsettled)[-room:], new_lines=True), refresh=True)
        self._next_frame = time.monotonic() + SECONDS_BETWEEN_FRAMES

    def _lines(self, text: str) -> list[_Line]:
        rendered = self._live.console.render_lines(_Markdown(text), pad=False)
        lines = list(dropwhile(lambda line: not line, map(_cleaned, rendered)))
        while lines and not lines[-1]:
            lines.pop()
        return [[], *lines] if lines and self._starts_with_blank_line else lines


class _CodeBlock(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # With no margin, code can be copied as it is, and a cut in a long block does not show.
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    elements = Markdown.elements | {"fence": _CodeBlock, "code_block": _CodeBlock}

    def __init__(self, text: str) -> None:
        # A hyperlink would be an escape code that holds the model's text, and would hide where it leads.
        super().__init__("", hyperlinks=False)
        self.parsed = parse(text)


def _showable(text: str, errors: str = "backslashreplace") -> str:
    """The text with control and unencodable characters escaped. Layout comes after, as it needs widths."""
    return terminal.visible(text).encode(sys.stdout.encoding, errors).decode(sys.stdout.encoding)


def _cleaned(line: _Line) -> _Line:
    """The line without padding, escaped again because Markdown decodes &#13; and a URL's %1B."""
    marks = {} if sys.stdout.encoding.lower().startswith("utf") else _ASCII_MARKS
    segments = [Segment(_showable(text.translate(marks), "replace"), style) for text, style, _ in line]
    while segments and not segments[-1].text.strip():
        segments.pop()
    return [*segments[:-1], Segment(segments[-1].text.rstrip(), segments[-1].style)] if segments else []
