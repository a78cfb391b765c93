"""The call that answers rows, for each task that a model may have."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenwire
from tokenwire import Classification, Embedding, Reply
from tokenwire._cli.rows.row import Defaults, Row
from tokenwire._cli.rows.turns import text_or_messages
from tokenwire._options import CHAT_OPTIONS, ClassifyOptions, EmbedOptions

Result = dict[str, Any]
# A call costs about as much as a small encoder's input, so rows share one.
_ROWS_PER_CALL = 32


class Job(NamedTuple):
    """What one line of the results answers."""

    row: Row
    sample: int = 0


class Generation:
    columns = tuple(field.name for field in dataclasses.fields(Reply))
    rows_per_call = 1

    def __init__(self, defaults: Defaults) -> None:
        self.defaults = defaults

    async def call(self, client: "tokenwire.AsyncClient", jobs: Sequence[Job]) -> list[Result]:
        [(row, sample)] = jobs
        keywords = self.defaults.keywords_for(row)
        if sample and type(seed := keywords.get("seed")) is int:
            keywords["seed"] = seed + sample  # as `generate(n=...)` counts
        return [vars(await client.generate(n=None, **keywords))]

    async def probe(self, client: "tokenwire.AsyncClient", row: Row) -> None:
        """Raises if the server refuses the row."""
        async with client.stream(**self.defaults.keywords_for(row)) as stream:
            await anext(stream)


class Pooling:
    """Classifies or embeds."""

    def __init__(self, defaults: Defaults, info: tokenwire.ModelInfo, pair_column: str | None) -> None:
        self.defaults, self._pair_column, self._embeds = defaults, pair_column, info.task == "embed"
        self.rows_per_call = max(1, min(_ROWS_PER_CALL, info.limits.max_inputs))
        names = [field.name for field in dataclasses.fields(Embedding if self._embeds else Classification)]
        self.columns = (*map(_column_of, names), *(() if self._embeds else ("labels",)), "summary")
        self._options = options_of(info.task)

    async def call(self, client: "tokenwire.AsyncClient", jobs: Sequence[Job]) -> list[Result]:
        inputs, options = zip(*(self._request(job.row) for job in jobs), strict=True)
        if any(each != options[0] for each in options):
            raise ValueError("rows with different options cannot share a call")
        if self._embeds:
            embedded = await client.embed(inputs, **options[0])
            answers: Sequence[object] = embedded.embeddings
            summary, shared = embedded.summary, dict[str, Any]()
        else:
            classified = await client.classify(inputs, **options[0])
            answers, summary = classified.classifications, classified.summary
            shared = {"labels": classified.labels}
        # The rest of the summary counts the whole call.
        shared["summary"] = {
            name: getattr(summary, name) for name in ("request_id", "overridden", "fingerprint")
        }
        return [{_column_of(name): value for name, value in vars(each).items()} | shared for each in answers]

    async def probe(self, client: "tokenwire.AsyncClient", row: Row) -> None:
        """Raises if the server refuses the row."""
        pair = {self._pair_column: "Hi"} if self._pair_column else {}
        await self.call(client, [Job(Row(row.line, {**row.fields, **pair}))])

    def _request(self, row: Row) -> tuple[Any, dict[str, Any]]:
        """The row's input, and its call's options."""
        defaults = self.defaults
        if not (row.problem or defaults.as_chat) and "messages" not in defaults.source(row):
            copied = filter(defaults.columns.keeps, {"system", *CHAT_OPTIONS} - {defaults.columns.prompt})
            row = dataclasses.replace(row, fields={**row.fields, **dict.fromkeys(copied)})
        options = defaults.keywords_for(row)
        [kind] = options.keys() & {"prompt", "messages", "token_ids"}
        value = options.pop(kind)
        for name in options.keys() - self._options:  # such as the `seed` that made a reply to be scored
            if not self.defaults.columns.keeps(name):
                raise ValueError(f"{name} is for a model that generates; copy it with --keep {name}")
            del options[name]
        if self._pair_column:
            value = _paired(kind, value, self._pair_column, row)
        if kind != "messages":
            return value, options
        if self._embeds:
            raise ValueError("an embedder takes text or token ids, not messages or a system message")
        chat_options = {name: options.pop(name) for name in CHAT_OPTIONS if name in options}
        return {"messages": value, **chat_options}, options


Task = Generation | Pooling


def options_of(task: str | None) -> set[str]:
    """The options that a classifier's or an embedder's rows and flags may have."""
    if task == "embed":
        return {*EmbedOptions.__annotations__}
    return {*ClassifyOptions.__annotations__, *CHAT_OPTIONS}


def check_flags(args: argparse.Namespace, options: Mapping[str, Any], task: str | None) -> None:
    """Refuses a flag that means nothing for the served model's task."""
    given = [*options, *(name for name in ("n", "pair_column", "chat", "system") if getattr(args, name))]
    if task == "classify":
        allowed = {*options_of(task), "pair_column", "chat", "system"}
    elif task == "embed":
        allowed = options_of(task)
    else:
        allowed = {*tokenwire.GenerateOptions.__annotations__, "n", "chat", "system"}
    if unfit := [name.replace("_", "-") for name in given if name not in allowed]:
        raise ValueError(f"--{unfit[0]} does not apply to this model, whose task is to {task}")


def _column_of(field: str) -> str:
    return "embedding" if field == "values" else field  # a data frame has `values` of its own


def _paired(kind: str, first: Any, name: str, row: Row) -> Any:
    """A pair of texts, or a chat with its reply."""
    second = row.fields.get(name, row.saved.get(name))
    if second is None:
        raise ValueError(f"this row has no {name}")
    if kind == "messages":
        # A result's `text` is what a model wrote, even if that looks like messages.
        reply = second if name == "text" and isinstance(second, str) else text_or_messages(name, second)
        return [*first, *([{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply)]
    if not (kind == "prompt" and isinstance(second, str)):
        raise ValueError(f"a pair is two texts; if {name} is a reply to the prompt, give --chat")
    return first, second
