"""Writes to stdout and stderr. A pipe gets the exact text in UTF-8; a terminal gets controls escaped."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenwire._cli.failures import writing

# Characters are escaped one by one, so an escape code that is split between chunks cannot get through.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_VISIBLE_CONTROLS = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
# A carriage return could overwrite a line, and escaping it would litter text with CRLF line ends.
_VISIBLE_CONTROLS[ord("\r")] = ""


def configure_output() -> None:
    # Python has no stream under `>&-` or `2>&-`, which scripts use to silence a command.
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.isatty():
        sys.stdout.reconfigure(errors="backslashreplace")
    else:
        sys.stdout.reconfigure(encoding="utf-8", newline="")


def visible(text: str) -> str:
    return text.translate(_VISIBLE_CONTROLS)


def write(text: str) -> None:
    with writing("stdout"):
        sys.stdout.write(visible(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()


@contextmanager
def text_block() -> Iterator[Callable[[str], None]]:
    """Yields a `write` for streamed text. On a terminal, an unfinished last line is ended afterwards."""
    last_text = "\n"

    def write_part(text: str) -> None:
        nonlocal last_text
        last_text = text or last_text
        write(text)

    try:
        yield write_part
    finally:
        if sys.stdout.isatty() and not last_text.endswith("\n"):
            write("\n")


@contextmanager
def reasoning_block() -> Iterator[Callable[[str], None]]:
    """Yields a `write` to stderr for streamed reasoning, which a terminal shows dimmed. It ends its line."""
    on_terminal = sys.stderr.isatty()
    dimmed = on_terminal and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
    last_text = "\n"

    def write_part(text: str) -> None:
        nonlocal last_text
        last_text = text or last_text
        shown = visible(text) if on_terminal else text
        # Reset after each part, so that a killed command does not leave the terminal dim.
        print(f"\x1b[2m{shown}\x1b[0m" if dimmed else shown, end="", file=sys.stderr, flush=True)

    try:
        yield write_part
    finally:
        if not last_text.endswith("\n"):
            print(file=sys.stderr, flush=True)


def note(message: str) -> None:
    """Prints one line on stderr, whatever a server put in the message."""
    line = visible(" ".join(message.splitlines()))
    print(f"tokenwire: {line}", file=sys.stderr)


def note_if_watched(message: str) -> None:
    """Like `note`, but only if stderr is a terminal: the line would clutter a log."""
    if sys.stderr.isatty():
        note(message)


def drop_unwritable_output() -> None:
    """Keeps Python from flushing to a closed pipe or a full disk at exit, and printing that error again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
