"""Runs the rows of `tokenwire batch`, several at once, and records them in order."""

import argparse
import asyncio
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.commands.batch import checks
from tokenwire._cli.commands.batch.calls import Caller
from tokenwire._cli.commands.batch.earlier_versions import earlier_run
from tokenwire._cli.commands.batch.fingerprints import Fingerprints, ServerChangedError
from tokenwire._cli.commands.batch.output import OutputLostError, open_results
from tokenwire._cli.commands.batch.table import Table
from tokenwire._cli.commands.batch.tasks import Generation, Job, Pooling, Result, Task, check_flags
from tokenwire._cli.flags.options import read_options
from tokenwire._cli.flags.rows import chosen_concurrency
from tokenwire._cli.rows.input import BatchInput, read_batch
from tokenwire._cli.rows.row import Columns, Defaults, Row, normal_name
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._cli.terminal.progress import progress_bar
from tokenwire._many.ordered import run_in_order

# An option of some rows fills these columns for those rows alone.
_COLUMNS_BY_OPTION: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("top_logprobs", "prompt_logprobs"), ("logprobs", "prompt_logprobs")),
    "return_prompt_token_ids": ("prompt_token_ids",),
}


def run_batch(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    options = read_options(args) | {"prompt_name": args.prompt_name, "dimensions": args.dimensions}
    options = {name: value for name, value in options.items() if value is not None}
    earlier, samples = earlier_run(args.output), args.n or 1
    pair_column = args.pair_column and normal_name(args.pair_column)
    columns = Columns(
        kept=tuple(sorted({*map(normal_name, args.keep), *filter(None, [pair_column])})),
        prompt=args.prompt_column and normal_name(args.prompt_column),
        copied_only=earlier.copied_only if earlier else (),
    )
    source = read_batch(args.input, args.format, args.encoding, columns)
    checks.check_columns(source, pair_column)
    info = client.info()
    check_flags(args, options, info.task)
    generates = info.task not in ("classify", "embed")
    as_chat = not args.raw and (
        args.chat or args.system is not None or (generates and info.has_chat_template)
    )
    defaults = Defaults(as_chat, args.raw, args.system, options, source.columns, args.hold_out)
    task = Generation(defaults) if generates else Pooling(defaults, info, pair_column)
    rows = earlier.rows_of(source.rows) if earlier else source.rows
    if not earlier:
        checks.check_inputs(rows, defaults, source.names)
        checks.check_final_replies(source, defaults, are_scored=not (generates or pair_column))
        checks.check_samples(rows, defaults, samples, info)
        checks.note_columns(source, sends_no_reply=info.task == "classify" and not pair_column)
    copies = _copies(rows, source, defaults)
    table = None if earlier else _table(rows, copies, samples, task)
    settings = _settings(info.model, source.format, args, defaults)
    fingerprints = Fingerprints(info)

    def adapter_of(row: Row) -> str:
        return str(defaults.option(row, "adapter") or "")

    def check_stored(row: Row, result: Mapping[str, Any]) -> None:
        fingerprints.check_stored(adapter_of(row), result)

    with open_results(args.output, source.sha256, settings, rows, check_stored, samples) as results:
        resumed, total = results.done, results.total
        if resumed:
            terminal.note(f"{args.output} already has {resumed} of {total} rows")
        if earlier and earlier.version == 1 and resumed < total:
            terminal.note(
                "an earlier release began this run, so not every change since then can be seen: "
                "its defaults differed, and it recorded less of the server"
            )

        def record(answer: Result) -> None:
            index, sample = divmod(results.done, samples)
            row = rows[index]
            if summary := answer.get("summary"):
                fingerprints.check_new(adapter_of(row), summary["fingerprint"])
            copied = {"line": row.line, **({"sample": sample} if args.n else {}), **copies[index]}
            results.append(table.line(copied, answer) if table else copied | answer)
            if error := answer.get("error"):
                terminal.note(f"{source.unit} {row.line}: {error['message']}")

        def how_to_resume() -> str:
            if not results.done:
                return "no row is done"
            return f"{results.done} of {total} rows are in {args.output}, and the same command resumes"

        try:
            with progress_bar() as progress:
                bar = progress.add_task("", total=total, completed=resumed)
                jobs = (Job(rows[at // samples], at % samples) for at in range(resumed, total))
                # One call more than the server runs, if rows share calls, so that it never waits for one.
                calls = info.limits.max_running // task.rows_per_call + (task.rows_per_call > 1)
                concurrency = chosen_concurrency(args, calls)
                asyncio.run(_answer(jobs, args, task, concurrency, record, partial(progress.advance, bar)))
        except tokenwire.TokenwireError as error:
            terminal.note(f"{failures.describe(error, args.address)}; {how_to_resume()}")
            return failures.FAILED
        except OutputLostError:
            raise
        except failures.WriteError as error:
            terminal.note(f"{error}; {how_to_resume()}")
            return failures.FAILED
        except ServerChangedError as error:
            terminal.note(f"{args.output} {error}; the run stops at {results.done} of {total} rows")
            return failures.FAILED
        except KeyboardInterrupt:
            terminal.note_if_watched(how_to_resume())
            raise

    if args.json:
        write_json({"rows": total, "failed": results.failed, "resumed": resumed})
    if results.failed:
        terminal.note(f"{results.failed} of {total} rows failed; {args.output} has the error of each")
        return failures.FAILED
    terminal.note_if_watched(f"{total} rows are in {args.output}")
    return 0


def _copies(rows: Sequence[Row], source: BatchInput, defaults: Defaults) -> list[Result]:
    """What each row gives its results."""
    kept = source.columns.copied(source.names)
    copies: list[Result] = [{"id": row.saved.get("id")} for row in rows]
    for row, copy in zip(rows, copies, strict=True):
        if kept:
            copy["kept"] = {name: row.saved.get(name) for name in kept}
        if defaults.hold_out:
            copy["held_out"] = defaults.final_reply(row)
    return copies


def _table(rows: Sequence[Row], copies: Sequence[Result], samples: int, task: Task) -> Table:
    asked = {name for row in rows for name in _COLUMNS_BY_OPTION if row.fields.get(name) is not None}
    table = Table(
        copies, samples, task.columns, [each for name in asked for each in _COLUMNS_BY_OPTION[name]]
    )
    moved = [f"{name}_json" for name in table.irregular] + [
        f"kept_json.{name}" for name in table.irregular_kept
    ]
    if moved:
        terminal.note(f"written as JSON text, since the type changes or shows late: {', '.join(moved)}")
    return table


def _settings(model: str, input_format: str, args: argparse.Namespace, defaults: Defaults) -> dict[str, Any]:
    """The settings that affect results. Unset ones are left out, so that a new flag breaks no old file."""
    settings = {
        "model": model,
        "input_format": input_format,
        "encoding": args.encoding,
        "prompts": "chat" if defaults.as_chat else "raw",
        "system": defaults.system,
        "keep": defaults.columns.kept or None,
        "prompt_column": defaults.columns.prompt,
        "pair_column": args.pair_column and normal_name(args.pair_column),
        "n": args.n,
        "hold_out": defaults.hold_out or None,
        **defaults.options,
    }
    if salt := defaults.options.get("cache_salt"):  # results get shared, and a salt is a secret
        settings["cache_salt"] = hashlib.sha256(salt.encode()).hexdigest()
    return {name: value for name, value in settings.items() if value is not None}


async def _answer(
    jobs: Iterator[Job],
    args: argparse.Namespace,
    task: Task,
    concurrency: int,
    record: Callable[[Result], None],
    advance: Callable[[int], None],
) -> None:
    client = tokenwire.AsyncClient(args.address, **args.client_settings)
    caller = Caller(client, task, args.wait)

    async def answers_to(group: list[Job]) -> list[Result]:
        answers = await caller.answer(group)
        advance(len(answers))
        return answers

    def record_each(answers: list[Result]) -> None:
        for answer in answers:
            record(answer)

    groups = iter(lambda: [*islice(jobs, task.rows_per_call)], [])
    async with client:
        await run_in_order(groups, answers_to, concurrency, record_each)
