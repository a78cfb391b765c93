"""Reads batch rows from CSV or TSV, in the dialects that spreadsheets export."""

import csv
import json
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, Literal, NamedTuple, get_args, get_origin

from tokenwire import GenerateOptions
from tokenwire._cli import terminal
from tokenwire._cli.batch.rows import (
    INPUT_NAMES,
    KNOWN_NAMES,
    Row,
    check_names,
    is_applied,
    lines_of,
    normal_name,
)

_DELIMITERS = ",;\t|"
# For a single column: spreadsheets do not quote another locale's delimiter, so none may split a cell.
_NO_DELIMITER = "\0"
_MAX_HEADER_LINE = 50
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    title_lines: int


def looks_like_csv(text: str) -> bool:
    header = _find_header(text)
    return header is not None and (not header.title_lines or len({*header.names} & {*KNOWN_NAMES}) > 1)


def csv_rows(text: str, kept: Collection[str]) -> Iterator[Row]:
    header = _find_header(text)
    if header is None:
        raise ValueError(
            f"none of its first {_MAX_HEADER_LINE} lines is a header with a column named prompt or messages; "
            "add one, or give --format lines"
        )
    check_names([name for name in header.names if name], kept, "column")
    if header.title_lines:
        terminal.note(f"the header is on line {header.line}, and the text above it is left out")
    lines = islice(lines_of(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = 'a quote is not closed, or one inside quotes is not doubled ("")'
            if header.line + reader.line_num > line:  # the next row's start is then unknown
                raise ValueError(f"line {line}: {problem}") from None
            yield Row(line, problem=problem)
            continue
        # Concatenated files repeat their header.
        if any(map(str.strip, cells)) and [*map(normal_name, cells)] != header.names:
            yield _row(line, header.names, cells, kept)


def _find_header(text: str) -> _Header | None:
    csv.field_size_limit(2**31 - 1)  # the default is less than a long prompt
    title_lines = 0
    for number, line in enumerate(islice(lines_of(text), _MAX_HEADER_LINE), 1):
        for delimiter in _DELIMITERS:
            names = [*map(normal_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]
            if any(name in INPUT_NAMES for name in names):
                return _Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names, title_lines)
        title_lines += bool(line.strip(f"{_DELIMITERS} \n"))
    return None


def _row(line: int, names: list[str], cells: list[str], kept: Collection[str]) -> Row:
    fields, problems = {}, []
    for column, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
        if not name and cell.strip():
            problems.append(f"column {column} has no name; name it, or quote a cell that holds the delimiter")
        elif name:
            try:
                fields[name] = _value(name, cell, kept) if cell else None
            except (ValueError, RecursionError) as error:
                problems.append(f"{name} cannot be {reprlib.repr(cell)}: {error}")
    return Row(line, fields, problems[0] if problems else None)


def _value(name: str, cell: str, kept: Collection[str]) -> Any:
    """Parses a cell by its option's type, so that a `stop` of 1 stays text."""
    if name in ("id", "prompt", "system") or not is_applied(name, kept):
        return cell
    types = get_args(GenerateOptions.__annotations__.get(name))
    word = cell.strip().lower()
    if str in types:
        is_list = name == "stop" and re.fullmatch(r'\[\s*".*"\s*\]', word, re.DOTALL)
        return json.loads(cell) if is_list else cell
    if not word:
        return None
    if any(get_origin(one) is Literal for one in types):
        return word
    if bool in types:
        if word not in _BOOLEANS:
            raise ValueError("it takes true or false")
        return _BOOLEANS[word]
    if int in types:
        # A column with empty cells is often saved with 32.0 for 32. But 1.000 may be a thousand.
        with suppress(ValueError):
            return int(re.sub(r"[.,]00?$", "", word))
        raise ValueError("it takes a whole number, in digits alone")
    if float in types:
        with suppress(ValueError):
            return float(word.replace(",", "."))  # no option goes into the thousands
        raise ValueError("it takes a number")
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"it takes JSON ({error.msg})") from None
