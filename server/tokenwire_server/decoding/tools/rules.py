"""Collects the Lark rules and the JSON parts of a grammar for calls."""

import json
import re
from collections.abc import Iterable
from typing import Any

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_CONSTRAINT_BYTES
from tokenwire_server.decoding.constraints.grammar import Grammar, Part, literal, schema_part
from tokenwire_server.prompts.forms.call_form import ID, NAME

FIELD = "chat.tools"
ANY_TEXT = "/(?s:.*)/"
# Each argument's schema takes a copy of the definitions that it refers to.
_MOST_BYTES = 16 * MAX_CONSTRAINT_BYTES
# References make the same rule many times over, which takes time and no room.
_MOST_STEPS = 2**18
_BYTES_PER_STEP = 128


class Rules:
    def __init__(self, special_ids: dict[str, int]) -> None:
        """`special_ids` has the special tokens of the form, by their text."""
        self._special_ids = special_ids
        self._cuts = re.compile(
            f"({'|'.join(map(re.escape, [*sorted(special_ids, key=len, reverse=True), NAME, ID]))})"
        )
        self._names: dict[str, str] = {}  # each rule's name, by its body
        self._lines: list[str] = []
        self._parts: dict[str, Part] = {}
        self._size = self._steps = 0

    def grammar(self, body: str) -> Grammar:
        return Grammar(FIELD, body, self._parts, "\n".join(self._lines))

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise InvalidRequestError(FIELD, "cannot be enforced: their schemas expand to too many values")

    def rule(self, body: str, attributes: str = "") -> str:
        return self._named("r", body, attributes)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def one_of(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(body or '""' for body in dict.fromkeys(bodies)))

    def reserve(self) -> str:
        """A name for a rule that refers to itself. `define` gives it its body."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, name: str, body: str) -> None:
        self._lines[int(name[1:])] = f"{name}: {body}"

    def json(self, schema: Any) -> str:
        key = json.dumps(schema)
        self.spend(1 + len(key) // _BYTES_PER_STEP)
        if key not in self._names:
            self._grow(key)
            name = f"part{len(self._parts)}"
            self._parts[name], self._names[key] = schema_part(FIELD, schema), f"@{name}"
        return self._names[key]

    def pieces(self, text: str) -> list[str]:
        """A form's text, cut at its special tokens and its slots."""
        return list(filter(None, self._cuts.split(text)))

    def is_special(self, piece: str) -> bool:
        return piece in self._special_ids

    def text(self, text: str, name: str = "") -> str:
        """A form's text, with a tool's name in its place."""
        return " ".join(literal(name) if piece == NAME else self._piece(piece) for piece in self.pieces(text))

    def _piece(self, piece: str) -> str:
        if self.is_special(piece):
            return f"<[{self._special_ids[piece]}]>"
        # Spell it letter by letter: the lexer never backtracks, and would stick in the longer of two texts.
        return "/[A-Za-z0-9]{9}/" if piece == ID else self.rule(" ".join(map(literal, piece)))

    def _named(self, prefix: str, body: str, attributes: str = "") -> str:
        self.spend(1 + len(body) // _BYTES_PER_STEP)
        if (key := f"{prefix}{attributes}: {body}") not in self._names:
            self._grow(body)
            self._names[key] = name = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[key]

    def _grow(self, text: str) -> None:
        self._size += len(text)
        if self._size > _MOST_BYTES:
            raise InvalidRequestError(FIELD, f"cannot be enforced: their grammar is over {_MOST_BYTES} bytes")
