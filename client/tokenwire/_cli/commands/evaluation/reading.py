"""Reads the file of `tokenwire eval` into examples. Its first row decides their kind."""

import argparse
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tokenwire._cli import terminal
from tokenwire._cli.commands.evaluation.answered import CHAT_OPTIONS, AnsweredReader
from tokenwire._cli.commands.evaluation.held_out import Answered, Example, in_users_words
from tokenwire._cli.commands.evaluation.labelled import TEXT_NAMES, LabelledReader, label_name
from tokenwire._cli.rows.input import read_batch
from tokenwire._cli.rows.row import Columns, normal_name


@dataclass(frozen=True)
class _DataColumns(Columns):
    """A data set's columns. A trainer takes any others beside its own, and so does this."""

    header_advice: ClassVar[str] = "add one, or name the column with --prompt-column"
    keeps_spaces: ClassVar[bool] = True  # a completion often starts with one

    @property
    def inputs(self) -> tuple[str, ...]:
        return super().inputs if self.prompt else (*super().inputs, *TEXT_NAMES)

    def allows(self, name: str, beside: Collection[str] = ()) -> bool:
        return True

    def applies(self, name: str) -> bool:
        return name in CHAT_OPTIONS


def read_held_out(args: argparse.Namespace) -> list[Example]:
    """Every row as an example. A row that is none stops the run: leaving it out would bias the result."""
    flags = {flag: getattr(args, f"{flag}_column") for flag in ("prompt", "completion", "label", "pair")}
    named = {flag: normal_name(name) for flag, name in flags.items() if name}
    # Alpaca's `output` becomes the completion, unless a flag names it.
    completion = named.get("completion", "output" if named.get("label") == "output" else "completion")
    columns = _DataColumns(prompt=named.get("prompt"), completion=completion)
    if columns.completion == (columns.prompt or "prompt"):
        raise ValueError(f"{columns.completion} cannot be both the prompt and its gold reply")
    found = read_batch(args.input, args.format, args.encoding, columns)
    source = "stdin" if args.input == "-" else args.input
    if found.format == "lines":
        raise ValueError(f"cannot read {source}: it is not JSON, Parquet, or CSV with a prompt column")
    for flag, name in named.items():
        if not any(name in row.fields or row.problem for row in found.rows):
            raise ValueError(f"cannot read {source}: no row has the --{flag}-column {name}")

    first = found.rows[0]
    reader: AnsweredReader | LabelledReader
    if label := named.get("label") or ("completion" not in named and label_name(first)):
        if "completion" in named:
            raise ValueError("--label-column is for a classifier, and --completion-column is not")
        reader = LabelledReader(label, columns.prompt, named.get("pair"), args.chat)
    elif "pair" in named:
        raise ValueError("--pair-column is for a classifier's rows; give --label-column too")
    else:
        reader = AnsweredReader(columns, first, args.chat, Path(args.input).parent)
    examples: list[Example] = []
    for row in found.rows:
        try:
            if row.problem:
                raise ValueError(row.problem)
            examples.append(reader.read(row, found.unit))
        except (TypeError, ValueError) as error:
            cause = in_users_words(str(error))
            raise ValueError(f"cannot read {source}: {found.unit} {row.line}: {cause}") from None
    used = {"id", *reader.used}
    if unused := {k: None for row in found.rows for k in row.fields if k not in used}:
        terminal.note(f"not used: {reprlib.repr([*unused])[1:-1]}")
    if isinstance(reader, AnsweredReader) and (early := reader.with_earlier_replies):
        terminal.note(
            f"{len(early)} of {len(examples)} rows, from {found.unit} {early[0]}, have several replies; "
            "only the last is held out"
        )
    if len({"prompt" in each.keywords for each in examples if isinstance(each, Answered)}) > 1:
        terminal.note("some rows are chats and others raw text; give --chat to make them all chats")
    return examples
