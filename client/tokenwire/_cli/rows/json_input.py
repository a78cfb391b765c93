"""Reads the records of JSON Lines, or of one JSON array."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from tokenwire._cli.flags.options import without_repeats
from tokenwire._cli.rows.row import lines_of

_OBJECTS_START = re.compile(r'\s*\[?\s*\{\s*"')
_TEXTS_START = re.compile(r'\s*\[\s*"')
_ARRAY_START = re.compile(r"\s*\[")
_INDENTED_START = re.compile(r"\s*\{[ \t]*\n")


def _refuse_constant(_: str) -> NoReturn:
    raise ValueError("JSON cannot hold NaN or an infinity; use null")


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_constant=_refuse_constant)


def looks_like_json(text: str) -> bool:
    return bool(_OBJECTS_START.match(text) or (_TEXTS_START.match(text) and isinstance(_decoded(text), list)))


def is_array(text: str) -> bool:
    return bool(_ARRAY_START.match(text))


def array_records(text: str) -> list[Any]:
    value = _decoded(text, names_line=True)
    if isinstance(value, ValueError):
        raise value
    return [{"prompt": item} if isinstance(item, str) else item for item in value]


def line_records(text: str) -> Iterator[tuple[int, Any]]:
    """Each line's number, and its value or else the error that says why it has none."""
    if _INDENTED_START.match(text):
        raise ValueError("it is an indented JSON object, not an array of rows or one row a line")
    for number, line in enumerate(lines_of(text), 1):
        if line := line.rstrip():
            yield number, _decoded(line)


def _decoded(text: str, names_line: bool = False) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if names_line else ""
        return ValueError(f"not JSON at {line}column {error.colno}: {error.msg}")
    except RecursionError:
        return ValueError("the JSON is nested too deeply")
    except ValueError as error:
        return error
