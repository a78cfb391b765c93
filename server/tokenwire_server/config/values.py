"""Parsers for single settings. Each raises a ValueError that says what it must be."""

import difflib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from tokenwire_server.config.text import decoded

_BYTE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
# By the type of pydantic's error.
_TOML_WORDS = {
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "dict_type": "must be a table",
}
MAX_FILE_BYTES = 2**20
ADAPTER_NAME = re.compile(r"[A-Za-z0-9._/-]{1,128}")
ADAPTER_NAME_RULE = "1 to 128 letters, digits, dots, dashes, underscores and slashes"


def typed(kind: Any, value: Any) -> Any:
    """A TOML value, checked against a type. Strictly, so that true is not a number and "0.7" is text."""
    try:
        return TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError as errors:
        error = errors.errors()[0]
        problem = _TOML_WORDS.get(error["type"], error["msg"].replace("Input should", "must"))
        raise ValueError(f"{problem}, got {error['input']!r:.200}") from None


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text.lower()

    return parse


def count(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        raise ValueError("must be a number of seconds, 0 or more")
    return float(text)


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not match:
        raise ValueError("must be a size such as 1000000, 512MiB or 2GB")
    return int(float(match[1]) * _BYTE_UNITS[match[2]])


def switch(text: str) -> bool:
    return one_of("true", "false", "1", "0")(text) in ("true", "1")


def address(text: str) -> str:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:50051 or [::]:50051")
    return text


def url(text: str) -> str:
    if not re.fullmatch(r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?/?", text):
        raise ValueError("must be a URL without a path, such as http://127.0.0.1:4317")
    return text


def origin(text: str) -> str:
    """A web origin as a browser writes it: in lower case, and without the scheme's own port."""
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d{1,5})?/?", text := text.lower()):
        raise ValueError("must be an origin without a path, such as https://app.example")
    return text.removesuffix("/").removesuffix(":443" if text.startswith("https:") else ":80")


def file_name(text: str) -> str:
    """A file name. An empty one, as from an unset shell variable, must not count as an absent flag."""
    if not text:
        raise ValueError("must name a file")
    return text


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text.lower()):
        raise ValueError("must be auto, cpu, cuda, cuda:N or mps")
    return text.lower()


def named_source(text: str) -> tuple[str, str]:
    """An adapter's name and its source. A folder may come without a name, which is then empty."""
    name, _, source = text.partition("=")
    with suppress(OSError, RuntimeError):  # too long for a path, or another user's home
        if text and Path(text).expanduser().is_dir():  # a run's name may hold "=", as in lr=1e-4
            return "", text
    if not (ADAPTER_NAME.fullmatch(name) and source):
        raise ValueError(f"must be NAME=SOURCE, with a name of {ADAPTER_NAME_RULE}, or a Trainer's folder")
    return name, source


def file_text(name: str) -> str:
    """Read a text file that a setting names."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"must be a file that can be read ({error.strerror})") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"must be a file of at most {MAX_FILE_BYTES} bytes")
    try:
        text = decoded(data)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"must be saved as UTF-8 (line {data.count(10, 0, error.start) + 1} is not)"
        ) from None
    if "\0" in text:
        raise ValueError("must be saved as UTF-8")
    if not text.strip():
        raise ValueError("must not be an empty file")
    return text


def file_lines(name: str) -> tuple[str, ...]:
    return _lines(file_text(name))


def _lines(text: str) -> tuple[str, ...]:
    return tuple(line.strip() for line in text.split("\n") if line.strip())


class KeyFile(NamedTuple):
    name: str
    keys: tuple[str, ...]  # as they were at start-up


def key_file(name: str) -> KeyFile:
    return KeyFile(name, keys_in(file_text(name)))


def keys_in(text: str) -> tuple[str, ...]:
    keys = tuple(line for line in _lines(text) if not line.startswith("#"))
    if not keys or not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise ValueError("must hold one key a line, in ASCII without spaces")
    return keys


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""
