"""Runs the rows of `tokenwire batch`, several at once, and records them in order."""

import argparse
import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.commands.batch import version_1
from tokenwire._cli.commands.batch.calls import Caller, RowError
from tokenwire._cli.commands.batch.fingerprints import Fingerprints, ServerChangedError
from tokenwire._cli.commands.batch.output import OutputLostError, open_results
from tokenwire._cli.flags.options import read_options
from tokenwire._cli.flags.rows import chosen_concurrency
from tokenwire._cli.rows.input import BatchInput, read_batch
from tokenwire._cli.rows.row import Columns, Defaults, Row, normal_name
from tokenwire._cli.rows.shapes import REPLY_NAMES
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._cli.terminal.progress import progress_bar
from tokenwire._many.ordered import run_in_order

_Result = dict[str, Any]


def run_batch(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    options = {name: value for name, value in read_options(args).items() if value is not None}
    kept = tuple(sorted(set(map(normal_name, args.keep))))
    begun_rows = version_1.row_count(args.output)
    copied_only = version_1.COPIED_ONLY if begun_rows else ()
    columns = Columns(kept, args.prompt_column and normal_name(args.prompt_column), copied_only)
    source = read_batch(args.input, args.format, args.encoding, columns)
    _check_rows(source, columns)
    info = client.info()
    as_chat = not args.raw and (args.chat or args.system is not None or info.has_chat_template)
    defaults = Defaults(as_chat, args.raw, args.system, options, columns, args.hold_out)
    if begun_rows:
        rows = version_1.rows_of(source.rows, begun_rows)
    else:
        _check_final_replies(rows := source.rows, defaults)
    concurrency = chosen_concurrency(args, info.limits.max_running)
    settings = _settings(info.model, source.format, args.encoding, defaults)
    fingerprints = Fingerprints(info)

    def adapter_of(row: Row) -> str:
        return str(defaults.option(row, "adapter") or "")

    def check_stored(row: Row, result: Mapping[str, Any]) -> None:
        fingerprints.check_stored(adapter_of(row), result)

    with open_results(args.output, source.sha256, settings, rows, check_stored) as results:
        resumed = results.done
        if resumed:
            terminal.note(f"{args.output} already has {resumed} of {len(rows)} rows")
        if begun_rows and resumed < len(rows):
            terminal.note(
                "an earlier release began this run, so not every change since then can be seen: "
                "its defaults differed, and it recorded less of the server"
            )

        def record(result: _Result) -> None:
            if summary := result.get("summary"):
                fingerprints.check_new(adapter_of(rows[results.done]), summary.fingerprint)
            results.append(result)
            if error := result.get("error"):
                terminal.note(f"line {result['line']}: {error['message']}")

        def how_to_resume() -> str:
            if not results.done:
                return "no row is done"
            return f"{results.done} of {len(rows)} rows are in {args.output}, and the same command resumes"

        try:
            with progress_bar() as progress:
                bar = progress.add_task("", total=len(rows), completed=resumed)
                rest = rows[resumed:]
                asyncio.run(_answer(rest, args, defaults, concurrency, record, lambda: progress.advance(bar)))
        except tokenwire.TokenwireError as error:
            terminal.note(f"{failures.describe(error, args.address)}; {how_to_resume()}")
            return failures.FAILED
        except OutputLostError:
            raise
        except failures.WriteError as error:
            terminal.note(f"{error}; {how_to_resume()}")
            return failures.FAILED
        except ServerChangedError as error:
            terminal.note(f"{args.output} {error}; the run stops at {results.done} of {len(rows)} rows")
            return failures.FAILED
        except KeyboardInterrupt:
            terminal.note_if_watched(how_to_resume())
            raise

    if args.json:
        write_json({"rows": len(rows), "failed": results.failed, "resumed": resumed})
    if results.failed:
        terminal.note(f"{results.failed} of {len(rows)} rows failed; {args.output} has the error of each")
        return failures.FAILED
    terminal.note_if_watched(f"{len(rows)} rows are in {args.output}")
    return 0


def _check_rows(source: BatchInput, columns: Columns) -> None:
    rows = source.rows
    if columns.prompt and not any(columns.prompt in row.saved for row in rows):
        raise ValueError(f"--prompt-column {columns.prompt}: the input has no column or key of that name")
    if all(row.problem for row in rows):
        raise ValueError(f"no row can be read as {source.format}; line {rows[0].line}: {rows[0].problem}")
    if absent := [name for name in columns.kept if not any(name in row.saved for row in rows)]:
        raise ValueError(f"--keep {absent[0]}: the input has no column or key of that name")


def _check_final_replies(rows: Sequence[Row], defaults: Defaults) -> None:
    """Refuses rows that would show the model their answer, and a --hold-out that would do nothing."""
    lines = [row.line for row in rows if defaults.final_reply(row)]
    if defaults.hold_out and not lines:
        raise ValueError("--hold-out: no row ends with an assistant message")
    if lines and not defaults.hold_out:
        raise ValueError(
            f"{len(lines)} of {len(rows)} rows, from line {lines[0]}, end with an assistant message; give "
            "--hold-out if that is the expected reply, or --continue-final-message to go on from it"
        )


def _settings(model: str, input_format: str, encoding: str | None, defaults: Defaults) -> dict[str, Any]:
    """The settings that affect results. Unset ones are left out, so that a new flag breaks no old file."""
    settings = {
        "model": model,
        "input_format": input_format,
        "encoding": encoding,
        "prompts": "chat" if defaults.as_chat else "raw",
        "system": defaults.system,
        "keep": defaults.columns.kept or None,
        "prompt_column": defaults.columns.prompt,
        "hold_out": defaults.hold_out or None,
        **defaults.options,
    }
    if salt := defaults.options.get("cache_salt"):  # results get shared, and a salt is a secret
        settings["cache_salt"] = hashlib.sha256(salt.encode()).hexdigest()
    return {name: value for name, value in settings.items() if value is not None}


async def _answer(
    rows: Sequence[Row],
    args: argparse.Namespace,
    defaults: Defaults,
    concurrency: int,
    record: Callable[[_Result], None],
    advance: Callable[[], None],
) -> None:
    client = tokenwire.AsyncClient(args.address, **args.client_settings)
    caller = Caller(client, defaults, args.wait)

    async def result_of(row: Row) -> _Result:
        result = {"line": row.line, "id": row.fields.get("id")}
        if kept := [*defaults.columns.kept, *(name for name in REPLY_NAMES if name in row.saved)]:
            result["kept"] = {name: row.saved.get(name) for name in kept}
        if defaults.hold_out:
            result["held_out"] = defaults.final_reply(row)
        try:
            result |= vars(await caller.answer(row))
        except RowError as error:
            result["error"] = {"code": error.code, "message": error.message}
        advance()
        return result

    async with client:
        await run_in_order(rows, result_of, concurrency, record)
