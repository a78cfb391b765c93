"""The output file of `tokenwire batch`. It is also the checkpoint, so no second file can disagree with it.

docs/cli.md describes the format. Every later release has to open versions 1 and 2.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tokenwire._cli import terminal
from tokenwire._cli.failures import WriteError, writing
from tokenwire._cli.rows.row import Row
from tokenwire._cli.terminal.json_output import json_line

# Sees each result that is already in the file, and raises ValueError to refuse the file.
Check = Callable[[Row, Mapping[str, Any]], None]

_FORMAT = "tokenwire-batch"
_VERSION = 2
_HEADER_START = f'{{"format": "{_FORMAT}", '.encode()
_RESULT_START = b'{"line": '
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet")


class OutputLostError(WriteError):
    """The output's name no longer leads to the results that were written."""


class Results:
    """An open output file. `done` counts the `rows` that have a result, and `failed` the errors."""

    def __init__(self, path: Path, file: BinaryIO, rows: Sequence[Row]) -> None:
        self._path, self._file = path, file
        self.rows = rows
        self.done = self.failed = self._size = 0

    def append(self, result: Mapping[str, Any]) -> None:
        self.write(json_line(result).encode())
        self.count(result)

    def keep(self, size: int) -> None:
        """Drops all but the file's first `size` bytes."""
        with writing(self._path):
            self._size = self._file.truncate(size)

    def write(self, data: bytes) -> None:
        self._size += len(data)
        with writing(self._path):
            while data:  # unbuffered, so that a failed write does not fail again on close
                data = data[os.write(self._file.fileno(), data) :]
            # Check that the path still names this file: writes to a deleted one succeed, and are lost.
            ours = os.fstat(self._file.fileno())
            is_in_place = self._path.exists() and os.path.samestat(ours, self._path.stat())
        if not is_in_place or ours.st_size != self._size:
            raise OutputLostError(f"{self._path} was removed, replaced or edited during the run")

    def count(self, result: Mapping[str, Any]) -> None:
        self.done += 1
        self.failed += "error" in result


@contextmanager
def open_results(
    path: Path, input_sha256: str, settings: Mapping[str, Any], rows: Sequence[Row], check: Check
) -> Iterator[Results]:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise ValueError(f"-o needs a regular file, from which a run can resume, and {path} is not one")
    header = {"format": _FORMAT, "version": _VERSION, "rows": len(rows), "input_sha256": input_sha256}
    header_line = json_line(header | {"settings": settings}).encode()
    with writing(path):
        opened = path.open("a+b")
    with opened as file:
        _lock(file, path)
        results = Results(path, file, rows)
        try:
            results.keep(_read_back(file, json.loads(header_line), results, check))
        except ValueError as error:
            raise ValueError(f"{path} {error}; it is unchanged, so give another -o, or remove it") from None
        if path.suffix.lower() in _TABLE_SUFFIXES:
            terminal.note(
                f"{path} will hold JSON Lines, not {path.suffix[1:].upper()}; .jsonl is a better name"
            )
        if not results.done:
            results.write(header_line)
        yield results
        with writing(path):
            os.fsync(file.fileno())


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another `tokenwire batch` is writing {path}") from None


def _read_back(file: BinaryIO, header: dict[str, Any], results: Results, check: Check) -> int:
    """Counts the results that are there, and returns how many bytes of the file to keep."""
    file.seek(0)
    start = file.read(len(_HEADER_START))
    first_line = start + file.readline() if _is_start_of(start, _HEADER_START) else start
    if not _is_start_of(first_line, _HEADER_START):
        raise ValueError("is not a file of `tokenwire batch` results")
    if not first_line.endswith(b"\n"):
        return 0
    stored = _parse(first_line)
    if stored.get("version") not in range(1, _VERSION + 1):
        raise ValueError(
            f"has format version {stored.get('version')}, and this release reads 1 to {_VERSION}"
        )
    end = 0  # a header with no results may be overwritten
    for number, line in enumerate(file, 2):
        if not line.endswith(b"\n") and _is_start_of(line, _RESULT_START):
            break  # a partial line, from a run that was killed
        if not results.done:
            _check_same_run(stored, header)
        result, rows = _parse(line), results.rows
        if results.done == len(rows) or result.get("line") != rows[results.done].line:
            raise ValueError(f"was edited or damaged: its line {number} is not the next row's result")
        check(rows[results.done], result)
        results.count(result)
        end = file.tell()
    return end


def _is_start_of(data: bytes, opening: bytes) -> bool:
    """Whether `data` can begin a line with `opening`. What a power loss left unsaved reads as zeros."""
    return opening.startswith(data.rstrip(b"\0")[: len(opening)])


def _parse(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _check_same_run(stored: dict[str, Any], header: dict[str, Any]) -> None:
    if stored.get("input_sha256") != header["input_sha256"]:
        raise ValueError("holds the results of another input")
    then, now = stored.get("settings"), header["settings"]
    if not isinstance(then, dict):
        raise ValueError("was edited or damaged: its header has no settings")
    if changed := [name for name in then | now if then.get(name) != now.get(name)]:
        changes = (f"{name} was {_brief(then.get(name))} and is {_brief(now.get(name))}" for name in changed)
        raise ValueError(f"was made with other settings ({', '.join(changes)})")


def _brief(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
