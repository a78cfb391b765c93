"""Reads a classifier's row: a text, a pair of texts or a chat, and its label."""

import reprlib
from typing import Any

from tokenwire._cli.commands.evaluation.held_out import Labelled
from tokenwire._cli.rows.row import Row
from tokenwire._cli.rows.shapes import PAIR
from tokenwire._cli.rows.turns import parsed, text_or_messages
from tokenwire._wire.prefills import classify_request

# The columns of GLUE and its kin. Pairs come first, since QNLI's second text is named `sentence`.
_INPUTS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("question1", "question2")),
    *(("premise", "hypothesis"), ("question", "sentence"), ("query", "document")),
    *(("text",), ("sentence",), ("messages",), ("prompt",)),
)
TEXT_NAMES = tuple(names[0] for names in _INPUTS)


def label_name(row: Row) -> str | None:
    """The column with a row's label, unless the row has a reply to hold out."""
    has_reply = row.fields.keys() & {"completion", "messages", *PAIR}
    return None if has_reply else next((name for name in ("label", "labels") if name in row.fields), None)


class LabelledReader:
    def __init__(self, label: str, first: str | None, second: str | None, as_chat: bool) -> None:
        self._label, self._as_chat = label, as_chat
        self._choices: list[tuple[str, ...]] = [(first,)] if first else [*_INPUTS]
        if second:
            self._choices = [(names[0], second) for names in self._choices if names[0] != second]
        self.used = {label}

    def read(self, row: Row, unit: str) -> Labelled:
        names = next((names for names in self._choices if row.fields.keys() >= {*names}), None)
        if names is None:
            found = reprlib.repr([*row.fields])[1:-1]
            raise ValueError(f"none of {found} is known as its text; name that with --prompt-column")
        if self._label in names:
            raise ValueError(f"{self._label} cannot be both the text and its label")
        if empty := [name for name in (*names, self._label) if row.fields.get(name) is None]:
            raise ValueError(f"its {empty[0]} is empty")
        self.used.update(names)
        label = row.fields[self._label]
        if isinstance(label, str) and (label := label.strip()).startswith("["):
            label = parsed(self._label, label)
        example = Labelled(row, unit, self._input(row, names), label)
        classify_request([example.input], {})  # finds what the client would refuse, before any model loads
        return example

    def _input(self, row: Row, names: tuple[str, ...]) -> str | list[Any]:
        if len(names) == 1:
            value = text_or_messages(names[0], row.fields[names[0]])
            return [{"role": "user", "content": value}] if self._as_chat and isinstance(value, str) else value
        if self._as_chat or not all(isinstance(row.fields[name], str) for name in names):
            raise ValueError(f"{' and '.join(names)} are a pair of texts, which cannot be a chat")
        return [row.fields[name] for name in names]
