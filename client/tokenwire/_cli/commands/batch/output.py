"""The output file of `tokenwire batch`. It is also the checkpoint, so no second file can disagree with it.

docs/cli.md describes the format. Every later release has to open versions 1 to 3. The header of version 3
is a column of the first result, since a line of its own would be a row to pandas and `datasets`.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tokenwire._cli import terminal
from tokenwire._cli.commands.batch.earlier_versions import HEADER_START
from tokenwire._cli.failures import WriteError, writing
from tokenwire._cli.rows.results_input import FORMAT, RUN_COLUMN
from tokenwire._cli.rows.row import Row
from tokenwire._cli.terminal.json_output import json_line, json_text

# Sees each result that is already in the file, and raises ValueError to refuse the file.
Check = Callable[[Row, Mapping[str, Any]], None]

_VERSION = 3
_FIRST_RESULT_START = f'{{"{RUN_COLUMN}": '.encode()
_RESULT_START = b'{"line": '
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet")


class OutputLostError(WriteError):
    """The output's name no longer leads to the results that were written."""


class Results:
    """An open output file. `done` counts its results, of `total`, and `failed` the errors."""

    def __init__(self, path: Path, file: BinaryIO, header: str, total: int) -> None:
        self._path, self._file, self._header = path, file, header
        self.total = total
        self.done = self.failed = self._size = 0

    def append(self, result: Mapping[str, Any]) -> None:
        self._write(json_line(result if self.done else {RUN_COLUMN: self._header, **result}).encode())
        self.count(result)

    def keep(self, size: int) -> None:
        """Drops all but the file's first `size` bytes."""
        with writing(self._path):
            self._size = self._file.truncate(size)

    def _write(self, data: bytes) -> None:
        self._size += len(data)
        with writing(self._path):
            while data:  # unbuffered, so that a failed write does not fail again on close
                data = data[os.write(self._file.fileno(), data) :]
            if not self._is_intact():
                raise OutputLostError(f"{self._path} was removed, replaced or edited during the run")

    def _is_intact(self) -> bool:
        """Whether the path still leads to every result. Writes to a deleted file succeed, and are lost."""
        ours = os.fstat(self._file.fileno())
        try:
            return os.path.samestat(ours, self._path.stat()) and ours.st_size == self._size
        except (FileNotFoundError, NotADirectoryError):
            return False

    def count(self, result: Mapping[str, Any]) -> None:
        self.done += 1
        self.failed += bool(result.get("error"))


@contextmanager
def open_results(
    path: Path,
    input_sha256: str,
    settings: Mapping[str, Any],
    rows: Sequence[Row],
    check: Check,
    samples: int = 1,
) -> Iterator[Results]:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise ValueError(f"-o needs a regular file, from which a run can resume, and {path} is not one")
    total = len(rows) * samples
    run = {"format": FORMAT, "version": _VERSION, "rows": total, "input_sha256": input_sha256}
    header = json_text(run | {"settings": settings})
    with writing(path):
        opened = path.open("a+b")
    with opened as file:
        _lock(file, path)
        results = Results(path, file, header, total)
        try:
            results.keep(
                _read_back(
                    file, json.loads(header), results, (row for row in rows for _ in range(samples)), check
                )
            )
        except ValueError as error:
            raise ValueError(f"{path} {error}; it is unchanged, so give another -o, or remove it") from None
        if path.suffix.lower() in _TABLE_SUFFIXES:
            terminal.note(
                f"{path} will hold JSON Lines, not {path.suffix[1:].upper()}; .jsonl is a better name"
            )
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


def _read_back(
    file: BinaryIO, header: dict[str, Any], results: Results, rows: Iterator[Row], check: Check
) -> int:
    """Counts the results that are there, and returns how many bytes of the file to keep."""
    file.seek(0)
    start = file.read(len(HEADER_START))
    first_line = start + file.readline() if _is_start_of_file(start) else start
    if not _is_start_of_file(first_line):
        raise ValueError("is not a file of `tokenwire batch` results")
    if not first_line.endswith(b"\n"):
        return 0
    stored, first_number = _parse(first_line), 2
    if start != HEADER_START:
        stored, first_number = _parse(str(stored.get(RUN_COLUMN))), 1
        file.seek(0)
    if not stored:
        raise ValueError("was edited or damaged: its line 1 has no header")
    if stored.get("version") not in range(1, _VERSION + 1):
        raise ValueError(
            f"has format version {stored.get('version')}, and this release reads 1 to {_VERSION}"
        )
    end = 0  # a header with no results may be overwritten
    for number, line in enumerate(file, first_number):
        if not line.endswith(b"\n") and _is_start_of(line, _RESULT_START):
            break  # a partial line, from a run that was killed
        if not results.done:
            _check_same_run(stored, header)
        result, row = _parse(line), next(rows, None)
        sample = results.done % header["settings"].get("n", 1)
        if row is None or (result.get("line"), result.get("sample", 0)) != (row.line, sample):
            raise ValueError(f"was edited or damaged: its line {number} is not the next row's result")
        check(row, result)
        results.count(result)
        end = file.tell()
    return end


def _is_start_of_file(data: bytes) -> bool:
    return _is_start_of(data, HEADER_START) or _is_start_of(data, _FIRST_RESULT_START)


def _is_start_of(data: bytes, opening: bytes) -> bool:
    """Whether `data` can begin a line with `opening`. What a power loss left unsaved reads as zeros."""
    return opening.startswith(data.rstrip(b"\0")[: len(opening)])


def _parse(line: bytes | str) -> dict[str, Any]:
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
