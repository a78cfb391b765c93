"""Refuses a run, before any call, whose rows and flags cannot be what the user means."""

from collections.abc import Sequence
from contextlib import suppress

from tokenwire import ModelInfo
from tokenwire._cli import terminal
from tokenwire._cli.rows.input import BatchInput
from tokenwire._cli.rows.row import EVERY_COLUMN, Defaults, Row
from tokenwire._cli.rows.shapes import INPUT_NAMES, REPLY_NAMES

MAX_RESULTS = 100_000_000


def check_columns(source: BatchInput, pair_column: str | None) -> None:
    rows, columns = source.rows, source.columns
    named = [("--prompt-column", columns.prompt), ("--pair-column", pair_column)]
    if not all(row.problem for row in rows):
        named += [("--keep", name) for name in columns.kept if name != EVERY_COLUMN]
    for flag, name in named:
        if name and name not in source.names:
            raise ValueError(f"{flag} {name}: the input has no column or key of that name")
    if all(row.problem for row in rows):
        first = rows[0]
        raise ValueError(
            f"no row can be read as {source.format}; {source.unit} {first.line}: {first.problem}"
        )


def check_inputs(rows: Sequence[Row], defaults: Defaults, names: Sequence[str]) -> None:
    """Refuses a file in which no row has one input."""
    for row in rows:
        with suppress(ValueError):
            defaults.source(row)
            return
    try:
        defaults.source(next(row for row in rows if not row.problem))
    except ValueError as error:
        raise ValueError(f"{error}; the columns for --prompt-column are {', '.join(names)}") from None


def check_final_replies(source: BatchInput, defaults: Defaults, are_scored: bool) -> None:
    """Refuses rows that would show the model their answer, and a --hold-out that would do nothing."""
    lines = [row.line for row in source.rows if defaults.final_reply(row)]
    if defaults.hold_out and not lines:
        raise ValueError("--hold-out: no row ends with an assistant message")
    if lines and not (defaults.hold_out or are_scored):
        raise ValueError(
            f"{len(lines)} of {len(source.rows)} rows, from {source.unit} {lines[0]}, end with an assistant "
            "message; give --hold-out if that is the expected reply, "
            "or --continue-final-message to go on from it"
        )


def check_samples(rows: Sequence[Row], defaults: Defaults, samples: int, info: ModelInfo) -> None:
    def is_greedy(row: Row) -> bool:
        if (temperature := defaults.option(row, "temperature")) is not None:
            return bool(temperature == 0)
        # An adapter may have a default of its own.
        return info.default_sampling.temperature == 0 and not defaults.option(row, "adapter")

    if len(rows) * samples > MAX_RESULTS:
        raise ValueError(f"--n {samples} would give more than {MAX_RESULTS:,} results; split the input")
    if samples > 1 and all(map(is_greedy, rows)):
        raise ValueError(
            f"--n {samples} would give equal replies, since they are greedy; give a --temperature"
        )


def note_columns(source: BatchInput, sends_no_reply: bool) -> None:
    """Says what is not plain from the flags: a data set's `choices` or `seed` may be only data."""
    columns = source.columns
    if EVERY_COLUMN in columns.kept:
        plain = ("id", "system", *INPUT_NAMES, *columns.kept)
        if options := [name for name in source.names if columns.applies(name) and name not in plain]:
            terminal.note(f"columns that are options too: {', '.join(options)}; rename one that is only data")
        if pictures := [name for name in source.names if name in ("image", "images")]:
            terminal.note(f"{pictures[0]} is only copied, and the model does not see it")
    unsent = {*source.names} - {columns.prompt}
    if sends_no_reply and (replies := [name for name in ("text", *REPLY_NAMES) if name in unsent]):
        terminal.note(f"only the prompt is classified; to add its reply, give --pair-column {replies[0]}")
