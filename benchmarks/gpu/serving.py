"""A real server through gRPC, under callers who each send a new request when their last one ends."""

import asyncio
import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import tokenwire
from benchmarks.gpu.models import TOKEN_IDS
from benchmarks.gpu.run import QUANTIZATIONS, Run, alone
from benchmarks.gpu.timing import copied_bytes_per_second
from benchmarks.results import Results, streams_column
from benchmarks.systems import GREEDY, tokenwire_server
from tokenwire._load.driver import at_concurrency, timed_stream
from tokenwire._load.figures import Timeline

_LOADS: dict[str, dict[str, Any]] = {
    "": {},
    ", top-p": {"temperature": 1, "top_k": 0, "top_p": 0.9},
    ", LoRA": {"adapter": "lora"},
}


def start(run: Run) -> None:
    """Start in bfloat16 with the server's log shown, and serve one round of the largest load."""
    with _server(run, "bfloat16", show_log=True) as address:
        timelines = _load(run, address, max(run.options.streams), 1, random.Random(0))
        print(f"{len(timelines)} callers each got their tokens.")


def serving(run: Run) -> None:
    steps, rates = Results(f"ms between tokens, {run.shape}"), Results(f"tokens/s, {run.shape}")
    first_tokens = Results(f"ms to the first token, {run.shape}")
    draw = random.Random(0)
    for name in QUANTIZATIONS:
        with _server(run, name, f"--adapter=lora={run.model.lora}") as address:
            for load, request in _LOADS.items():
                for callers in run.options.streams:
                    # The first round is a burst, and in the last the callers leave.
                    timelines = _load(run, address, callers, run.options.rounds + 2, draw, **request)
                    figures = steady_figures(timelines)
                    for table, figure in zip((steps, rates, first_tokens), figures, strict=True):
                        table.add(name + load, streams_column(callers), figure)
    print("", steps.table(), rates.table(), first_tokens.table(), *_targets(run, steps), sep="\n\n")


def steady_figures(timelines: Sequence[Timeline]) -> tuple[float, float, float]:
    """The mean ms between tokens, tokens a second, and the median ms to a first token.

    They cover the time from the first call's end to the last call's start, when callers keep arriving.
    """
    begin, end = min(line.tokens[-1] for line in timelines), max(line.sent for line in timelines)
    gaps = [b - a for line in timelines for a, b in pairwise(line.tokens) if begin < b <= end]
    tokens = sum(begin < arrival <= end for line in timelines for arrival in line.tokens)
    waits = [line.first_token_seconds for line in timelines if line.sent >= begin]
    return 1000 * statistics.mean(gaps), tokens / (end - begin), 1000 * statistics.median(waits)


@contextmanager
def _server(run: Run, name: str, *flags: str, show_log: bool = False) -> Iterator[str]:
    flags += ("--runner=torch", f"--device={run.options.device}", "--dtype=bfloat16")
    flags += (f"--quantize={QUANTIZATIONS[name]}", f"--max-running={max(run.options.streams)}")
    with tokenwire_server(str(run.model.folder), *flags, show_log=show_log) as server:
        with tokenwire.Client(server.address) as client:
            run.check_path(name, client.info().backend_reason)
        print(f"{name} was ready after {server.start_seconds:.0f} s.")
        yield server.address


def _load(
    run: Run, address: str, callers: int, rounds: int, draw: random.Random, **request: Any
) -> list[Timeline]:
    """Replies differ in length, so that prefills fall among other callers' decode steps."""
    mean = run.options.new_tokens
    lengths = [draw.randint(mean - mean // 2, mean + mean // 2) for _ in range(callers * rounds)]
    prompts = [draw.choices(TOKEN_IDS, k=run.options.prompt_tokens) for _ in lengths]

    async def send() -> list[Timeline]:
        async with tokenwire.AsyncClient(address) as client:
            await client.health()  # connects
            call = partial(timed_stream, client, **GREEDY | request)
            calls = [
                partial(call, token_ids=p, max_new_tokens=n) for p, n in zip(prompts, lengths, strict=True)
            ]
            return await at_concurrency(calls, callers)

    timelines = asyncio.run(send())
    for line, length in zip(timelines, lengths, strict=True):
        if line.error or len(line.tokens) != length:
            raise RuntimeError(f"a call gave {len(line.tokens)} of {length} tokens, and status {line.error}")
    return timelines


def _targets(run: Run, steps: Results) -> Iterator[str]:
    if (one := streams_column(1)) in steps.columns:
        step, most = steps.median("bfloat16", one), streams_column(max(run.options.streams))
        bandwidth = alone(copied_bytes_per_second, run.options.device) / 1e9
        fraction = run.model.weight_bytes / 1e9 / (step / 1000) / bandwidth
        yield f"One stream reads the weights at {fraction:.0%} of a copy's {bandwidth:.0f} GB/s. Target: 80%."
        ratio = steps.median("bfloat16", most) / step
        yield f"A step at {most} takes {ratio:.2f}x as long. Target: 1.5x at 64."
    worst = max(
        steps.median(f"nf4{load}", column) / steps.median(f"bfloat16{load}", column)
        for load in _LOADS
        for column in steps.columns
    )
    yield f"At its worst load, nf4 takes {worst:.2f}x as long as bfloat16. Target: under 1x."
