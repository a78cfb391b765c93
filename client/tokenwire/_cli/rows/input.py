"""Reads the file of `tokenwire batch` or `tokenwire eval` into rows."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, get_args

from tokenwire import GenerateOptions
from tokenwire._cli.flags.options import without_repeats
from tokenwire._cli.rows.csv_input import csv_rows, looks_like_csv
from tokenwire._cli.rows.row import Columns, Row, lines_of, normal_name
from tokenwire._cli.terminal.text_input import whole_text

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000

_FORMATS_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_DOCUMENT_START = re.compile(r"\s*(\[\s*\{|\{[ \t]*\n)")


@dataclass(frozen=True)
class BatchInput:
    sha256: str
    format: str
    rows: list[Row]


def read_batch(source: str, format_name: str | None, encoding: str | None, columns: Columns) -> BatchInput:
    try:
        data = _read_bytes(source)
        text = _text(data, encoding)
        format_name = (
            format_name or _FORMATS_BY_SUFFIX.get(Path(source).suffix.lower()) or _guess_format(text, columns)
        )
        rows = list(islice(_rows(text, format_name, columns), MAX_ROWS + 1))
        if not rows:
            raise ValueError("it has no rows")
        if len(rows) > MAX_ROWS:
            raise ValueError(f"it has more than {MAX_ROWS:,} rows; split it")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read {'stdin' if source == '-' else source}: {reason}") from None
    return BatchInput(hashlib.sha256(data).hexdigest(), format_name, rows)


def _read_bytes(source: str) -> bytes:
    if source == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("nothing is piped to it")
    data = bytearray()
    with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
        while block := file.read(2**20):
            data += block
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes; split it")
    return bytes(data)


def _text(data: bytes, encoding: str | None) -> str:
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise ValueError("it is a workbook or a compressed file; save it as CSV, or unpack it")
    if data.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
        raise ValueError("it is a Parquet or Arrow file; save it as JSON Lines, as `Dataset.to_json` does")
    hint = "save it as UTF-8, or give --encoding, such as cp1252 or utf-16-le"
    try:
        text = whole_text(data, encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a known encoding") from None
    except UnicodeError as error:
        raise ValueError(f"{error}; {hint}") from None
    if "\0" in text:
        raise ValueError(f"it holds zero bytes; {hint}")
    # Concatenated files have a BOM at the start of each.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


def _guess_format(text: str, columns: Columns) -> str:
    if _JSON_START.match(text):
        return "jsonl"
    return "csv" if columns.prompt or looks_like_csv(text, columns) else "lines"


def _rows(text: str, format_name: str, columns: Columns) -> Iterator[Row]:
    if format_name == "csv" and text.strip():
        return csv_rows(text, columns)
    lines = ((number, line) for number, line in enumerate(lines_of(text), 1) if line.strip())
    if format_name == "lines":
        return (Row(number, {"prompt": line.rstrip()}) for number, line in lines)
    if _JSON_DOCUMENT_START.match(text):
        raise ValueError("it is a JSON list or indented JSON, not one object a line; `jq -c` can convert it")
    return (_json_row(number, line, columns) for number, line in lines)


def _json_row(number: int, line: str, columns: Columns) -> Row:
    fields = {}
    try:
        value = json.loads(line.rstrip(), object_pairs_hook=without_repeats, parse_constant=_refuse_constant)
        if not isinstance(value, dict):
            raise ValueError('a row must be a JSON object, such as {"prompt": "Hi"}')
        fields = dict(_field(normal_name(name), item) for name, item in value.items())
        columns.check([*map(normal_name, value)], "key")
    except json.JSONDecodeError as error:
        return Row(number, problem=f"not JSON at column {error.colno}: {error.msg}")
    except RecursionError:
        return Row(number, problem="the JSON is nested too deeply")
    except ValueError as error:
        return Row(number, fields, str(error))
    return Row(number, fields)


def _field(name: str, value: Any) -> tuple[str, Any]:
    """A JSON key and its value, with 32.0 read as 32 for an integer option.

    A column with empty cells is often saved as floats. From 2**53 up, a float has lost digits.
    """
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return name, int(value) if is_whole and int in get_args(
        GenerateOptions.__annotations__.get(name)
    ) else value


def _refuse_constant(_: str) -> NoReturn:
    raise ValueError("JSON cannot hold NaN or an infinity; use null")
