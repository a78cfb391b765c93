"""Reads the file of `tokenwire batch` or `tokenwire eval` into rows."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args

from tokenwire import GenerateOptions
from tokenwire._cli.rows import json_input, results_input
from tokenwire._cli.rows.csv_input import csv_rows, looks_like_csv
from tokenwire._cli.rows.parquet_input import parquet_records
from tokenwire._cli.rows.row import EVERY_COLUMN, Columns, Row, lines_of, normal_name
from tokenwire._cli.rows.shapes import INPUT_NAMES, shaped
from tokenwire._cli.terminal.text_input import whole_text

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000

_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
_INTEGER_OPTIONS = {name for name, kind in GenerateOptions.__annotations__.items() if int in get_args(kind)}


@dataclass(frozen=True)
class BatchInput:
    sha256: str
    format: str
    rows: list[Row]
    columns: Columns  # as given, but all kept if the rows are results

    @cached_property
    def names(self) -> list[str]:
        """Every column or key, in the file's order."""
        return [*dict.fromkeys(chain.from_iterable(row.saved for row in self.rows))]

    @property
    def unit(self) -> str:
        """What a row's `line` counts."""
        return "row" if self.format in ("json", "parquet") else "line"


def read_batch(source: str, format_name: str | None, encoding: str | None, columns: Columns) -> BatchInput:
    try:
        data = _read_bytes(source)
        format_name, found, columns = _rows(data, format_name, Path(source).suffix.lower(), encoding, columns)
        rows = [_in_shape(row, columns) for row in islice(found, MAX_ROWS + 1)]
        if not rows:
            raise ValueError("it has no rows")
        if len(rows) > MAX_ROWS:
            raise ValueError(f"it has more than {MAX_ROWS:,} rows; split it")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read {'stdin' if source == '-' else source}: {reason}") from None
    return BatchInput(hashlib.sha256(data).hexdigest(), format_name, rows, columns)


def rows_of(records: Iterable[Any], columns: Columns) -> list[Row]:
    """The rows of a table that is already in memory."""
    return [_in_shape(row, columns) for row in _record_rows(enumerate(records, 1), columns, "column")]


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
    if data.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        raise ValueError("it is an Arrow file; save it with `Dataset.to_parquet` or `Dataset.to_json`")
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
    if json_input.looks_like_json(text):
        return "jsonl"
    return "csv" if columns.prompt or looks_like_csv(text, columns) else "lines"


def _rows(
    data: bytes, format_name: str | None, suffix: str, encoding: str | None, columns: Columns
) -> tuple[str, Iterator[Row], Columns]:
    """The file's format, its rows as they were saved, and the columns that they were read with."""
    format_name = format_name or _FORMATS_BY_SUFFIX.get(suffix)
    if format_name == "parquet" or data.startswith(b"PAR1\x15"):
        return "parquet", *_rows_of_records(enumerate(parquet_records(data, MAX_BYTES), 1), columns, "column")
    text = _text(data, encoding)
    format_name = format_name or _guess_format(text, columns)
    if format_name == "csv" and text.strip():
        return "csv", csv_rows(text, columns), columns
    if format_name == "lines":
        lines = enumerate(map(str.rstrip, lines_of(text)), 1)
        return "lines", (Row(number, {"prompt": line}) for number, line in lines if line), columns
    # People give either kind of JSON either name.
    if json_input.is_array(text):
        return "json", *_rows_of_records(enumerate(json_input.array_records(text), 1), columns, "key")
    return "jsonl", *_rows_of_records(json_input.line_records(text), columns, "key")


def _rows_of_records(
    records: Iterator[tuple[int, Any]], columns: Columns, kind: str
) -> tuple[Iterator[Row], Columns]:
    first = [*islice(records, 1)]
    records = chain(first, records)
    if any(results_input.is_header(record) or results_input.is_result(record) for _, record in first):
        columns = replace(columns, kept=tuple(sorted({*columns.kept, EVERY_COLUMN})))
        records = results_input.records_of(records)
    return _record_rows(records, columns, kind), columns


def _record_rows(records: Iterable[tuple[int, Any]], columns: Columns, kind: str) -> Iterator[Row]:
    @cache  # most rows have the same keys
    def names_of(keys: tuple[str, ...]) -> tuple[list[str], str | None]:
        names = [*map(normal_name, keys)]
        try:
            columns.check(names, kind)
        except ValueError as error:
            return names, str(error)
        return names, None

    for number, record in records:
        if isinstance(record, ValueError):
            yield Row(number, problem=str(record))
        elif not isinstance(record, dict):
            yield Row(number, problem='a row must be a JSON object, such as {"prompt": "Hi"}')
        else:
            names, problem = names_of(tuple(record))
            fields = dict(zip(names, record.values(), strict=True))
            for name in _INTEGER_OPTIONS.intersection(names):
                fields[name] = _whole(fields[name])
            yield Row(number, fields, problem)


def _whole(value: Any) -> Any:
    """32.0 as 32: a column with empty cells is often saved as floats. From 2**53 up, digits are lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _in_shape(row: Row, columns: Columns) -> Row:
    saved = fields = row.fields
    if row.problem:
        return Row(row.line, saved, row.problem, saved)
    if columns.kept:
        # What is only copied must not shape the row, or fail it.
        data = (*columns.copied_only, *(INPUT_NAMES if columns.prompt else ()))
        fields = {
            name: value
            for name, value in saved.items()
            if name == columns.prompt or not (name in data and columns.keeps(name))
        }
    try:
        return Row(row.line, shaped(fields, columns.prompt, columns.completion), None, saved)
    except ValueError as error:
        return Row(row.line, saved, str(error), saved)
