"""A batch row, its allowed fields, and how it combines with the flags into a request."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenwire import GenerateOptions
from tokenwire._options import CONSTRAINTS, chat_option

INPUT_NAMES = ("prompt", "messages", "token_ids")
KNOWN_NAMES = ("id", "system", *INPUT_NAMES, *GenerateOptions.__annotations__)
# With --keep these are data and not options, as they were before the options existed. A data set may well
# have a `thinking` column, and a run that keeps it must resume as it began.
DATA_IF_KEPT = (
    "thinking",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
    "separate_reasoning",
    "max_reasoning_tokens",
    "typical_p",
)


@dataclass(frozen=True, slots=True)
class Row:
    """One input row. `line` is where it starts in the file, and `problem` says why it could not be read."""

    line: int
    fields: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None


def lines_of(text: str) -> Iterator[str]:
    # Not splitlines, which also splits at characters that a prompt may hold, and copies the whole text.
    return (match[0] for match in re.finditer(".*\n|.+", text))


def normal_name(name: str) -> str:
    """The name in snake case: `Max new tokens`, `max-new-tokens` and `maxNewTokens` are `max_new_tokens`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def is_applied(name: str, kept: Collection[str]) -> bool:
    """Whether a column or key has a meaning for the request, and is not only copied."""
    return name in KNOWN_NAMES and not (name in DATA_IF_KEPT and name in kept)


def check_names(names: list[str], kept: Collection[str], kind: str) -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise ValueError(f"the {kind} {name!r} appears twice")
        if name not in KNOWN_NAMES and name not in kept:
            nearest = difflib.get_close_matches(name, KNOWN_NAMES, n=1)
            guess = f"rename it {nearest[0]!r}, or " if nearest else ""
            raise ValueError(f"unknown {kind} {name!r}; {guess}copy it to the results with --keep {name}")


@dataclass(frozen=True)
class Defaults:
    """The values that the flags give every row. A row's own value overrides the flag's."""

    as_chat: bool
    raw: bool
    system: str | None
    options: Mapping[str, Any]
    kept: tuple[str, ...]

    def keywords_for(self, row: Row) -> dict[str, Any]:
        if row.problem:
            raise ValueError(row.problem)
        given = {name: value for name, value in row.fields.items() if value is not None}
        own = {name: value for name, value in given.items() if is_applied(name, self.kept)}
        own.pop("id", None)
        if isinstance(biases := own.get("logit_bias"), dict):  # JSON's keys are always text
            own["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
        source = {name: own.pop(name) for name in INPUT_NAMES if name in own}
        if len(source) != 1:
            names = " and ".join(source) or "none"
            raise ValueError(f"a row needs one of prompt, messages and token_ids, and this has {names}")
        system = own.pop("system", None)
        # A reply has one constraint, so a row's replaces the flag's of any kind.
        replaced = CONSTRAINTS if own.keys() & CONSTRAINTS else ()
        options = {name: value for name, value in self.options.items() if name not in replaced} | own
        return self._input(source, system, chat_option(options)) | options

    def _input(self, source: dict[str, Any], own_system: Any, option: str | None) -> dict[str, Any]:
        system = self.system if own_system is None else own_system
        start = [] if system is None else [{"role": "system", "content": system}]
        match source:
            case {"prompt": prompt} if not (isinstance(prompt, str) and prompt.strip()):
                raise ValueError("prompt must be text that is not blank")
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
