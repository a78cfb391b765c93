"""The two kinds of example: a prompt with its gold reply, and a classifier's input with its label."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire._cli.commands.evaluation.answers import as_text
from tokenwire._cli.rows.row import Row

Reply = str | dict[str, Any]  # a text, or after a chat the assistant's message


@dataclass(frozen=True)
class _InFile:
    row: Row
    unit: str  # what the row's number counts

    @property
    def line(self) -> int:
        return self.row.line

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"


@dataclass(frozen=True)
class Answered(_InFile):
    keywords: Mapping[str, Any]  # the prompt and its options, as `score` and `generate` take them
    gold: Reply  # of a preference pair, the chosen one
    rejected: Reply | None = None

    @property
    def replies(self) -> list[Reply]:
        return [self.gold] if self.rejected is None else [self.gold, self.rejected]

    @property
    def question(self) -> str:
        return self.keywords.get("prompt") or as_text(self.keywords["messages"][-1])


@dataclass(frozen=True)
class Labelled(_InFile):
    input: str | list[Any]  # a text, a pair of texts or a list of messages
    label: Any  # a name, an index, a number, or a list of those

    @property
    def question(self) -> str:
        return self.input if isinstance(self.input, str) else "\n".join(map(as_text, self.input[-2:]))


Example = Answered | Labelled


def in_users_words(cause: str) -> str:
    """The cause of a refusal, without the names of the request's fields."""
    return cause.replace("candidates[0]", "the reply").replace("candidates[1]", "the rejected reply")
