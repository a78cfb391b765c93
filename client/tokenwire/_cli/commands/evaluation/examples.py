"""Reads held-out data in TRL's formats, and parts each row into a prompt and its gold reply."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenwire._cli import terminal
from tokenwire._cli.rows.input import read_batch
from tokenwire._cli.rows.row import Columns, Row
from tokenwire._cli.rows.turns import parsed, text_or_messages
from tokenwire._wire.prefills import score_request

_CHAT_OPTIONS = ("tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Example:
    line: int
    keywords: Mapping[str, Any]  # the prompt and its options, as `score` and `generate` take them
    gold: str | dict[str, Any]  # a text, or after a chat the assistant's message


@dataclass(frozen=True)
class DataColumns(Columns):
    """A data set's columns. A trainer takes any others beside its own, and so does this."""

    header_advice: ClassVar[str] = "add one, or name the column with --prompt-column"
    keeps_spaces: ClassVar[bool] = True  # a completion often starts with one

    def allows(self, name: str, beside: Collection[str] = ()) -> bool:
        return True

    def applies(self, name: str) -> bool:
        return name in _CHAT_OPTIONS


def read_examples(
    source: str, format_name: str | None, encoding: str | None, columns: DataColumns, as_chat: bool
) -> list[Example]:
    """Every row as an example. A row that is none stops the run: leaving it out would bias the result."""
    found = read_batch(source, format_name, encoding, columns)
    name = "stdin" if source == "-" else source
    if found.format == "lines":
        raise ValueError(
            f"cannot read {name}: it is neither JSON Lines nor CSV with a prompt or messages column"
        )
    if columns.completion == (columns.prompt or "prompt"):
        raise ValueError(f"{columns.completion} cannot be both the prompt and its gold reply")
    if columns.completion != "completion" and not any(columns.completion in row.fields for row in found.rows):
        raise ValueError(f"cannot read {name}: no row has the --completion-column {columns.completion}")
    examples, used, early = [], {"id", *_CHAT_OPTIONS}, list[int]()
    for row in found.rows:
        try:
            names = _names_in(row, columns)
            examples.append(_checked(_example(row, names, as_chat, early)))
        except (TypeError, ValueError) as error:
            cause = str(error).replace("candidates[0]", "the reply")
            raise ValueError(f"cannot read {name}: {found.unit} {row.line}: {cause}") from None
        used.update(names)
    if unused := {key: None for row in found.rows for key in row.fields if key not in used}:
        terminal.note(f"not used: {reprlib.repr([*unused])[1:-1]}")
    if early:
        terminal.note(
            f"{len(early)} of {len(examples)} rows, from line {early[0]}, have several replies; "
            "only the last is held out"
        )
    return examples


def _checked(example: Example) -> Example:
    """The example, if the client can make a request of it."""
    options = dict(example.keywords)
    score_request(options.pop("prompt", None), options.pop("messages", None), None, [example.gold], options)
    return example


def _names_in(row: Row, columns: DataColumns) -> list[str]:
    """The fields that hold the example: a prompt and its completion, or else one list of messages."""
    if row.problem:
        raise ValueError(row.problem)
    present = {name for name, value in row.fields.items() if value is not None}
    prompt, completion = columns.prompt or "prompt", columns.completion
    if {prompt, completion} <= present:
        return [prompt, completion]
    if (whole := columns.prompt or "messages") in present and completion not in row.fields:
        return [whole]
    if whole in present and whole != prompt:
        return [whole, completion] if completion in present else [whole]
    if {prompt, completion} <= row.fields.keys():
        raise ValueError(f"its {completion if prompt in present else prompt} is empty")
    found = reprlib.repr(sorted(present))[1:-1] or "nothing"
    raise ValueError(
        f"a row needs messages, or {prompt} and {completion}, and this has {found}; "
        "name other columns with --prompt-column and --completion-column"
    )


def _example(row: Row, names: list[str], as_chat: bool, early: list[int]) -> Example:
    """`early` collects the lines whose prompts hold replies that a trainer may have scored too."""
    for name in ("images", "image"):  # a trainer shows these to the model even if no message mentions them
        if row.fields.get(name) and name not in names:
            raise ValueError(f"eval reads only text; to do without its {name}, remove that column")
    prompt, *rest = (_text_or_messages(name, row.fields[name]) for name in names)
    options = {name: parsed(name, value) for name in _CHAT_OPTIONS if (value := row.fields.get(name))}
    if isinstance(prompt, str):
        if not rest:
            raise ValueError(f"{names[0]} is not a list of messages, and the row has no completion beside it")
        if not prompt.strip():
            raise ValueError(f"its {names[0]} is blank")
        if isinstance(rest[0], str) and not (as_chat or options):
            return Example(row.line, {"prompt": prompt}, rest[0])
        prompt = [{"role": "user", "content": prompt}]
    replies = rest[0] if rest else prompt
    if isinstance(replies, str):
        replies = [{"role": "assistant", "content": replies}]
    *messages, gold = [*prompt, *replies] if rest else prompt
    if gold.get("role") != "assistant":
        role = reprlib.repr(gold.get("role"))
        raise ValueError(f"the last of its {names[-1]} has the role {role}, so there is no reply to hold out")
    if not messages:
        raise ValueError("no message comes before its reply")
    if sum(message.get("role") == "assistant" for message in replies) > 1:
        early.append(row.line)
    return Example(row.line, {"messages": messages, **options}, gold)


def _text_or_messages(name: str, value: Any) -> str | list[dict[str, Any]]:
    value = text_or_messages(name, value)
    return value if isinstance(value, str) else [_with_text(message) for message in value]


def _with_text(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise ValueError("a message has content that is not text, and eval reads only text")
        message["content"] = "".join(part["text"] for part in parts)
    return message
