"""Reads batch rows from CSV or TSV, in the dialects that spreadsheets export."""

import csv
import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, Literal, NamedTuple, get_args, get_origin

from tokenwire import GenerateOptions
from tokenwire._cli import terminal
from tokenwire._cli.rows.row import KNOWN_NAMES, Columns, Row, lines_of, normal_name
from tokenwire._cli.rows.shapes import INPUT_NAMES, REPLY_NAMES

_DELIMITERS = ",;\t|"
# For a single column: spreadsheets do not quote another locale's delimiter, so none may split a cell.
_NO_DELIMITER = "\0"
_MAX_HEADER_LINE = 50
_SAMPLE_LINES = 50
_FENCE = "```"  # around a table that was copied from a chat or a README
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Header(NamedTuple):
    line: int
    text: str
    delimiter: str
    names: list[str]
    title_lines: int


def looks_like_csv(text: str, columns: Columns) -> bool:
    """Whether a file with no telling name is a table, rather than one prompt a line."""
    header = _find_header(text, columns)
    if header is None:
        return False
    names = [name for name in header.names if name]
    if len(names) == 1:
        return not header.title_lines
    if all(columns.allows(name, names) for name in names):
        return True
    below = islice(lines_of(text), header.line, header.line + _SAMPLE_LINES)
    widths = [len(cells) for cells in csv.reader(below, delimiter=header.delimiter) if cells]
    rows_fit = 2 * widths.count(len(header.names)) > len(widths)
    # "Summarize my emails, messages, and calls" has a cell named messages too.
    is_prose = f"{header.delimiter} " in header.text.replace("\xa0", " ") and any(
        "_" in name for name in names if not columns.allows(name, names)
    )
    if header.title_lines and len({*names} & {*KNOWN_NAMES}) == 1:
        return rows_fit and not is_prose
    return rows_fit or not is_prose


def csv_rows(text: str, columns: Columns) -> Iterator[Row]:
    header = _find_header(text, columns)
    if header is None:
        raise ValueError(
            f"none of its first {_MAX_HEADER_LINE} lines is a header with a column named "
            f"{columns.prompt or 'prompt or messages'}; {columns.header_advice}"
        )
    names = [name for name in header.names if name]
    try:
        columns.check(names, "column")
    except ValueError as error:
        raise ValueError(f"{error}; if line {header.line} is not a header, give --format lines") from None
    if header.title_lines:
        terminal.note(f"the header is on line {header.line}, and the text above it is left out")
    lines = lines_of(text)
    is_fenced = sum(line.lstrip().startswith(_FENCE) for line in islice(lines, header.line)) % 2
    has_replies = any(name in REPLY_NAMES and name not in columns.copied_only for name in names)
    keeps_spaces = columns.keeps_spaces or has_replies  # a reply often starts with one
    skips_spaces = not keeps_spaces or f"{header.delimiter} " in header.text
    if skips_spaces and keeps_spaces:
        terminal.note(
            "the header has spaces after its delimiters, so a cell keeps leading ones only in quotes"
        )
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=skips_spaces, strict=True)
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
        if not any(map(str.strip, cells)):
            continue
        if is_fenced and "".join(cells).strip() == _FENCE:
            if any(map(str.strip, lines)):
                raise ValueError(
                    f"line {line} ends a Markdown code block, and text follows; keep only the table"
                )
            return
        # Concatenated files repeat their header. With one column, it cannot be told from a prompt.
        if [*map(normal_name, cells)] != header.names:
            yield _row(line, header.names, cells, columns)
        elif len(names) == 1:
            terminal.note(f"line {line} looks like the header, and is read as a row")
            yield _row(line, header.names, cells, columns)


def _find_header(text: str, columns: Columns) -> _Header | None:
    csv.field_size_limit(2**31 - 1)  # the default is less than a long prompt
    title_lines, lone = 0, None
    for number, line in enumerate(islice(lines_of(text), _MAX_HEADER_LINE), 1):
        for delimiter in _DELIMITERS:
            names = [*map(normal_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]
            if any(name in columns.inputs for name in names):
                separator = delimiter if len(names) > 1 else _NO_DELIMITER
                header = _Header(number, line, separator, names, title_lines)
                named = [name for name in names if name]
                if len(named) > 1 or named[0] in (*INPUT_NAMES, columns.prompt):
                    return header
                lone = lone or header  # "Conversations" may be a title
        title_lines += bool(line.strip(f"{_DELIMITERS} \n"))
    return lone


def _row(line: int, names: list[str], cells: list[str], columns: Columns) -> Row:
    fields, problems = {}, []
    for column, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
        if not name and cell.strip():
            problems.append(f"column {column} has no name; name it, or quote a cell that holds the delimiter")
        elif name:
            try:
                fields[name] = _value(name, cell, columns) if cell else None
            except (ValueError, RecursionError) as error:
                problems.append(f"{name} cannot be {reprlib.repr(cell)}: {error}")
    return Row(line, fields, problems[0] if problems else None)


def _value(name: str, cell: str, columns: Columns) -> Any:
    """Parses a cell by its option's type, so that a `stop` of 1 stays text."""
    if name in ("id", "prompt", "system") or not columns.applies(name):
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
