"""Turns the bytes of stdin or of a file into text. Every input of the command comes through here."""

import io
import json
import re


def whole_text(
    data: bytes, encoding: str | None = None, *, errors: str = "strict", keep_line_ends: bool = False
) -> str:
    """`data` as text: in `encoding`, or else in the UTF that its first bytes show.

    Raises a UnicodeError that names the line.
    """
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UnicodeError(f"line {line} is not {encoding.upper().removesuffix('-SIG')} text") from None
    return text if keep_line_ends else re.sub("\r\n?", "\n", text)


def text_stream(pipe: io.BufferedReader) -> io.TextIOWrapper:
    """Decodes a pipe as its lines arrive, like `whole_text`. A bad byte spoils only its own line."""
    return io.TextIOWrapper(pipe, json.detect_encoding(pipe.peek()), "surrogateescape")
