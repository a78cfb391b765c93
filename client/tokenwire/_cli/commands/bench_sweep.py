"""Runs `tokenwire bench` at each concurrency or arrival rate, and prints the results."""

import argparse
import asyncio
import random
import string
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._load.driver import at_concurrency, at_rate, timed_stream
from tokenwire._load.figures import Figures, Percentiles, Timeline

_CONCURRENCIES = (1, 8, 32)
_CALLS_PER_SLOT = 4
_SECONDS_AT_A_RATE = 30


@dataclass(frozen=True)
class _Load:
    concurrency: int | None
    rate: float | None
    figures: Figures


@dataclass(frozen=True)
class _Report:
    model: str
    prompt_tokens: int
    max_new_tokens: int
    loads: tuple[_Load, ...]


def run_sweep(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    info = client.info()
    # The prompts are not seeded, or a second run would find them in the server's prefix cache.
    rng = random.Random()
    # Some vocabularies have unused ids, so valid ones come from the server's tokenizer.
    gibberish = "".join(rng.choices(string.ascii_letters + " " * 12, k=20_000))
    token_ids = sorted(set(client.tokenize(gibberish, adapter=args.adapter).token_ids))

    def new_request() -> dict[str, Any]:
        return {
            "token_ids": rng.choices(token_ids, k=args.prompt_tokens),
            "max_new_tokens": args.max_new_tokens,
            "temperature": args.temperature,
            "adapter": args.adapter,
            "ignore_eos": True,
        }

    _check_workload(client, new_request())
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty()) as progress:

        async def measure(concurrency: int | None, rate: float) -> _Load:
            usual = _CALLS_PER_SLOT * concurrency if concurrency else round(_SECONDS_AT_A_RATE * rate)
            count = args.requests or max(usual, _CALLS_PER_SLOT)
            bar = progress.add_task(f"{concurrency} at once" if concurrency else f"{rate:g}/s", total=count)
            async with tokenwire.AsyncClient(args.address, **args.client_settings) as caller:
                await caller.health()  # connects, so that no call is charged for that

                async def call() -> Timeline:
                    timeline = await timed_stream(caller, **new_request())
                    progress.advance(bar)
                    return timeline

                calls = [call] * count
                started = time.perf_counter()
                sending = at_concurrency(calls, concurrency) if concurrency else at_rate(calls, rate, rng)
                figures = Figures.of(await sending, time.perf_counter() - started)
            return _Load(concurrency, rate or None, figures)

        if args.rate:
            loads = [asyncio.run(measure(None, rate)) for rate in args.rate]
        else:
            usual = [n for n in _CONCURRENCIES if n <= (args.requests or n)]
            loads = [asyncio.run(measure(concurrency, 0)) for concurrency in args.concurrency or usual]

    if args.json:
        write_json(_Report(info.model, args.prompt_tokens, args.max_new_tokens, tuple(loads)))
    else:
        _write_table(loads)
    failed = [f"{count} with {code}" for load in loads for code, count in load.figures.failed.items()]
    if failed:
        terminal.note(f"calls failed: {', '.join(failed)}")
    return failures.FAILED if failed else 0


def _check_workload(client: "tokenwire.Client", request: dict[str, Any]) -> None:
    """Makes one call, which warms the server up and finds a bad flag before the load starts."""
    summary = client.generate(**request).summary
    if summary.usage.truncated_prompt_tokens or summary.finish_reason == tokenwire.FinishReason.CONTEXT_FULL:
        raise ValueError("--prompt-tokens and --max-new-tokens together do not fit the model's context")
    if summary.overridden:
        terminal.note(f"the server uses its fixed value for {', '.join(summary.overridden)}")


def _write_table(loads: Sequence[_Load]) -> None:
    def milliseconds(seconds: Percentiles | None) -> str:
        return f"{1000 * seconds.p50:.1f} / {1000 * seconds.p99:.1f}" if seconds else "-"

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    load_title = "at once" if loads[0].concurrency else "sent/s"
    latencies = ("first token ms\np50 / p99", "between tokens ms\np50 / p99")
    for title in (load_title, "done", "failed", "calls/s", "tokens/s", *latencies):
        table.add_column(title, justify="right", overflow="fold")
    for load in loads:
        figures = load.figures
        table.add_row(
            f"{load.concurrency or load.rate:g}",
            str(figures.completed),
            str(sum(figures.failed.values())),
            f"{figures.requests_per_second:.2f}",
            f"{figures.tokens_per_second:.1f}",
            milliseconds(figures.first_token_seconds),
            milliseconds(figures.between_tokens_seconds),
        )
    console = Console(color_system=None, width=None if sys.stdout.isatty() else 200)
    with console.capture() as captured:
        console.print(table)
    terminal.write(captured.get())
