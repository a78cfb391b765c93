"""A batch row, its allowed fields, and how it combines with the flags into a request."""

import difflib
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tokenwire import GenerateOptions
from tokenwire._cli.rows.shapes import CONVERSATIONS, INPUT_NAMES, INSTRUCTION, PAIR, REPLY_NAMES, shape_names
from tokenwire._options import CONSTRAINTS, chat_option

KNOWN_NAMES = ("id", "system", *INPUT_NAMES, *GenerateOptions.__annotations__)
EVERY_COLUMN = "*"


@dataclass(frozen=True, slots=True)
class Row:
    """One input row, with its `fields` in TRL's shape. `problem` says why it could not be read."""

    line: int  # where it starts in the file, or in a JSON array or Parquet its number, from 1
    fields: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None
    saved: Mapping[str, Any] = field(default_factory=dict, compare=False)  # in the file's own shape


def lines_of(text: str) -> Iterator[str]:
    # Not splitlines, which also splits at characters that a prompt may hold, and copies the whole text.
    return (match[0] for match in re.finditer(".*\n|.+", text))


def normal_name(name: str) -> str:
    """The name in snake case: `Max new tokens`, `max-new-tokens` and `maxNewTokens` are `max_new_tokens`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


@dataclass(frozen=True)
class Columns:
    """The columns or keys that the flags name, in addition to the known ones."""

    kept: Collection[str] = ()
    prompt: str | None = None
    copied_only: Collection[str] = ()  # names that lose their known meaning if they are kept
    completion: str = "completion"
    header_advice: ClassVar[str] = "add one, name the column with --prompt-column, or give --format lines"
    # Whether a space that starts a CSV cell is data, unless the header's cells have one too.
    keeps_spaces: ClassVar[bool] = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.prompt,) if self.prompt else (*INPUT_NAMES, INSTRUCTION, *CONVERSATIONS, PAIR[0])

    def allows(self, name: str, beside: Collection[str] = ()) -> bool:
        """Whether a row may have the name, `beside` its others."""
        named = (*KNOWN_NAMES, *PAIR, self.prompt, self.completion, *self.kept)
        return name in named or name in shape_names(beside, self.prompt)

    def keeps(self, name: str) -> bool:
        return name in self.kept or EVERY_COLUMN in self.kept

    def copied(self, names: Iterable[str]) -> list[str]:
        """Those that go to the results. An expected reply does so unasked, since it is not sent."""
        named = (*self.kept, *REPLY_NAMES)
        only_by_name = ("id", "cache_salt")  # the id has its own place, and a salt is a secret
        return [name for name in names if name in named or (self.keeps(name) and name not in only_by_name)]

    def applies(self, name: str) -> bool:
        """Whether the name has its known meaning for the request, and is not only copied."""
        if name == self.prompt:
            return name in INPUT_NAMES
        may_be_data = name in self.copied_only or (self.prompt and name in INPUT_NAMES)
        return name in KNOWN_NAMES and not (may_be_data and self.keeps(name))

    def check(self, names: list[str], kind: str) -> None:
        for index, name in enumerate(names):
            if name in names[:index]:
                raise ValueError(f"the {kind} {name!r} appears twice")
            if not (self.allows(name, names) or self.keeps(name)):
                nearest = difflib.get_close_matches(name, KNOWN_NAMES, n=1, cutoff=0.7)
                fix = f"rename it {nearest[0]!r}, or " if nearest else ""
                if not (self.prompt or {*names} & {*self.inputs} - {*PAIR}):
                    fix += f"send it with --prompt-column {name}, or "
                fix += f"copy it to the results with --keep {name}, or all with --keep '*'"
                raise ValueError(f"unknown {kind} {name!r}; {fix}")


@dataclass(frozen=True)
class Defaults:
    """The values that the flags give every row. A row's own value overrides the flag's."""

    as_chat: bool
    raw: bool
    system: str | None
    options: Mapping[str, Any]
    columns: Columns = Columns()
    hold_out: bool = False

    def keywords_for(self, row: Row) -> dict[str, Any]:
        if row.problem:
            raise ValueError(row.problem)
        given = {name: value for name, value in row.fields.items() if value is not None}
        own = {name: value for name, value in given.items() if self.columns.applies(name)}
        for name in ("id", *INPUT_NAMES):
            own.pop(name, None)
        if isinstance(biases := own.get("logit_bias"), dict):  # JSON's keys are always text
            own["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
        source = self.source(row)
        if self.hold_out and self.final_reply(row):
            source = {"messages": source["messages"][:-1]}
        if (system := own.pop("system", None)) == "":
            system = None
        # A reply has one constraint, so a row's replaces the flag's of any kind.
        replaced = CONSTRAINTS if own.keys() & CONSTRAINTS else ()
        options = {name: value for name, value in self.options.items() if name not in replaced}
        if "seed" in options:  # one seed for all would give repeated rows the same reply
            options["seed"] = _row_seed(options["seed"], row.line)
        options |= own
        return self._input(source, system, chat_option(options)) | options

    def option(self, row: Row, name: str) -> Any:
        """An option's value for this row: its own, or else the flag's."""
        own = row.fields.get(name) if self.columns.applies(name) else None
        return self.options.get(name) if own is None else own

    def final_reply(self, row: Row) -> dict[str, Any] | None:
        """The assistant message that ends the row, as in training data, unless it is to be continued."""
        with suppress(ValueError):
            match self.source(row):
                case {"messages": [*_, {"role": "assistant"} as last]}:
                    return None if self.option(row, "continue_final_message") else dict(last)
        return None

    def source(self, row: Row) -> dict[str, Any]:
        """The row's input, under the keyword that sends it."""
        chosen = self.columns.prompt
        names = [
            name
            for name, value in row.fields.items()
            if value is not None and (name == chosen or (name in INPUT_NAMES and self.columns.applies(name)))
        ]
        if chosen and names != [chosen]:
            other = next((name for name in names if name != chosen), None)
            raise ValueError(
                f"a row has one input, and --prompt-column is {chosen}; copy the other with --keep {other}"
                if chosen in names
                else f"this row has no {chosen}"
            )
        if len(names) != 1:
            found = " and ".join(names) + "; choose with --prompt-column" if names else "none"
            raise ValueError(f"a row needs one of prompt, messages and token_ids, and this has {found}")
        value = row.fields[names[0]]
        if names[0] in ("messages", "token_ids"):
            return {names[0]: value}
        match value:
            case [dict(), *_]:  # as in TRL's conversational data sets
                return {"messages": value}
        return {"prompt": value}

    def _input(self, source: dict[str, Any], own_system: Any, option: str | None) -> dict[str, Any]:
        system = self.system if own_system is None else own_system
        start = [] if system is None else [{"role": "system", "content": system}]
        match source:
            case {"prompt": prompt} if not (isinstance(prompt, str) and prompt.strip()):
                raise ValueError("prompt must be text that is not blank, or a list of messages")
            case {"prompt": prompt} if not self.raw and (self.as_chat or start or option):
                return {"messages": [*start, {"role": "user", "content": prompt}]}
            case {"messages": [{"role": "system"}, *_]} if own_system is None:
                return source
            case {"messages": list(messages)}:
                return {"messages": [*start, *messages]}
        if (start or option) and "messages" not in source:
            what = "a system message" if start else option
            raise ValueError(f"{what} needs a chat, so it cannot go with --raw or token_ids")
        return source


def _row_seed(seed: int, line: int) -> int:
    """A row's seed: hashed, so that neighbouring --seed values share none. 48 bits stay exact in JSON."""
    return int.from_bytes(hashlib.sha256(f"{seed} {line}".encode()).digest()[:6], "big")
