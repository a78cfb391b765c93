"""Turns the bytes of stdin or of a file into text. Every input of the command comes through here."""

import io
import json
import re

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def open_text(
    file: io.BufferedReader, encoding: str | None = None, newline: str | None = None
) -> io.TextIOWrapper:
    """The file as text: in `encoding`, or else in the UTF that its first bytes show.

    A byte that does not decode becomes a lone surrogate, so that it spoils only its own line.
    """
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek()), "surrogateescape", newline)


def whole_text(data: bytes, encoding: str | None = None, newline: str | None = None) -> str:
    """All of `data` as text. Raises UnicodeError, with the line where it can, if any of it is not."""
    file = open_text(io.BufferedReader(io.BytesIO(data)), encoding, newline)
    name = file.encoding.upper().removesuffix("-SIG")
    try:
        text = file.read()
    except UnicodeError:  # only bytes from 128 up can become surrogates
        raise UnicodeError(f"it is not {name} text") from None
    if bad := _UNDECODED_BYTE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise UnicodeError(f"line {line} is not {name} text")
    return text
