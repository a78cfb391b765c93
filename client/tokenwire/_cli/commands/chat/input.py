"""Reads the user's turns, from a line editor or from a pipe."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from tokenwire._cli.commands.chat.history import PrivateHistory
from tokenwire._cli.terminal.text_input import text_stream

_MAX_LINE_CHARACTERS = 2**24


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())


def typed_turns(keep_history: bool) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        "> ",
        history=PrivateHistory() if keep_history else None,
        key_bindings=keys,
        enable_suspend=True,
        output=create_output(sys.stderr if sys.stderr.isatty() else sys.stdout),
    )
    while True:
        try:
            text = editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if text.strip():
            yield text


def piped_turns() -> Iterator[str]:
    """Yields each line of stdin as it arrives, so that a program can read a reply before it sends more."""
    if sys.stdin is None:
        return
    lines = text_stream(cast(io.BufferedReader, sys.stdin.buffer))
    while line := lines.readline(_MAX_LINE_CHARACTERS + 1):
        if len(line) > _MAX_LINE_CHARACTERS:
            raise ValueError(f"a line of stdin is longer than {_MAX_LINE_CHARACTERS:,} characters")
        if line.strip():
            yield line.removesuffix("\n")


@contextmanager
def typing_hidden() -> Iterator[None]:
    """Turns off terminal echo, which would move the cursor during a redraw. Typed keys stay buffered."""
    if sys.platform == "win32":
        yield
        return
    import termios

    usual, hidden = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    # Without NOFLSH, Ctrl-C discards output that the terminal has yet to read.
    hidden[3] = hidden[3] & ~termios.ECHO | termios.NOFLSH
    termios.tcsetattr(sys.stdin, termios.TCSANOW, hidden)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
