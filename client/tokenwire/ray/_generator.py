"""`Generator`, which answers the rows of a Ray Data batch as `tokenwire batch` does those of a file."""

import asyncio
import dataclasses
import json
from collections.abc import Mapping, Sequence
from enum import EnumType
from functools import partial
from typing import Any, Unpack, get_args, get_origin, get_type_hints

import pyarrow as pa

from tokenwire import GenerateOptions, Reply, TokenwireError
from tokenwire._cli.commands.batch.calls import Caller
from tokenwire._cli.commands.batch.table import Table
from tokenwire._cli.commands.batch.tasks import Generation, Job, Result
from tokenwire._cli.rows.input import rows_of
from tokenwire._cli.rows.parquet_input import table_records
from tokenwire._cli.rows.row import EVERY_COLUMN, Columns, Defaults, Row, normal_name
from tokenwire._cli.terminal.json_output import json_text
from tokenwire._many.ordered import run_in_order
from tokenwire._wire.requests import generate_request
from tokenwire.ray._placement import Source, end_with_server, serve_in_actor

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bytes: pa.list_(pa.int64())}


def _arrow_type(hint: Any) -> Any:
    if dataclasses.is_dataclass(hint):
        hints = get_type_hints(hint).items()
        return pa.struct({name: _arrow_type(str if name == "overridden" else each) for name, each in hints})
    if get_origin(hint) is tuple:
        return pa.list_(_arrow_type(get_args(hint)[0]))
    first = (get_args(hint) or [hint])[0]  # of `float | None`, or of a Literal
    return _SCALARS[str if isinstance(first, str | EnumType) else first]


# Stated, since a block of errors or of empty lists would show no types.
_ANSWER = pa.schema(
    [
        *(field for field in _arrow_type(Reply) if field.name != "tool_calls"),
        *((name, pa.string()) for name in ("tool_calls_json", "error", "error_code")),
    ]
)


class Generator:
    """For `Dataset.map_batches`. Each actor runs a private server, with `settings` as for `tokenwire.serve`.

    The other keywords are the flags of `tokenwire batch`.
    """

    def __init__(
        self,
        model: Source,
        *,
        settings: Mapping[str, Any] | None = None,
        prompt_column: str | None = None,
        keep: Sequence[str] = (EVERY_COLUMN,),
        system: str | None = None,
        raw: bool = False,
        hold_out: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> None:
        generate_request(None, [{"role": "user", "content": "Hi"}], None, options)  # or every row would fail
        self._server = serve_in_actor(model, settings or {})
        if (info := self._server.info()).task != "generate":
            raise ValueError(f"a Generator needs a model that generates, and this one's task is {info.task}")
        kept = [*map(normal_name, [keep] if isinstance(keep, str) else keep)]
        columns = Columns(kept, prompt_column and normal_name(prompt_column))
        as_chat = not raw and (system is not None or info.has_chat_template)
        self._defaults = Defaults(as_chat, raw, system, options, columns, hold_out)
        self._concurrency = info.limits.max_running

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, pa.Table):  # numpy's or pandas' columns
            batch = pa.table({name: pa.array(batch[name].tolist(), from_pandas=True) for name in batch})
        rows = rows_of(table_records(batch), self._defaults.columns)
        table = Table([{}], 1, Generation.columns, ())
        lines = [table.line({}, answer) for answer in asyncio.run(self._answer(rows))]
        results = pa.Table.from_pylist(json.loads(json_text(lines)), _ANSWER)
        if self._defaults.hold_out:
            held_out = [json_text(self._defaults.final_reply(row)) for row in rows]
            results = results.add_column(0, "held_out_json", pa.array(held_out, pa.string()))
        names = {normal_name(name): name for name in batch.column_names}
        if kept := [names[name] for name in self._defaults.columns.copied(names)]:
            results = results.add_column(0, "kept", batch.select(kept).to_struct_array())
        return results.add_column(0, "id", batch[names["id"]]) if "id" in names else results

    async def _answer(self, rows: Sequence[Row]) -> list[Result]:
        answers: list[Result] = []
        async with self._server.as_async() as client:
            caller = Caller(client, Generation(self._defaults), wait_seconds=0)
            groups = ([Job(self._checked(row))] for row in rows)
            try:
                await run_in_order(groups, caller.answer, self._concurrency, answers.extend)
            except TokenwireError:
                await end_with_server(client)
                raise
        return answers

    def _checked(self, row: Row) -> Row:
        """A block has no line numbers that outlast a retry, so the `id` takes their part in a row's seed."""
        defaults, refused = self._defaults, partial(Row, 0, row.fields)
        if defaults.final_reply(row) and not defaults.hold_out:
            return refused("it ends with an assistant message; give hold_out or continue_final_message")
        if "seed" in defaults.options and row.fields.get("id") is None and not row.problem:
            return refused("with a seed, each row needs an id")
        return dataclasses.replace(row, line=row.fields.get("id", 0))
