"""A closed-loop load from several processes, measured over a window of time.

Each caller sends a new random prompt when its last reply ends. One Python process reads messages no faster
than a server sends them, so the callers are spread over several.
"""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count, pairwise
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.harness.processes import cpu_seconds
from benchmarks.harness.streams import Call, Stream, open_streams
from tokenwire._load.figures import Percentiles, Timeline

_CALLERS_A_PROCESS = 32
_CUE_TOKENS, _MISCOPIED = 4, 0.05
_WORKER = "from benchmarks.harness.steady_load import work; work()"


class LoadError(Exception):
    """A call failed, or the server gave too little to measure."""


@dataclass(frozen=True)
class Load:
    callers: int
    seconds: float  # the window, which goes on to each process's next token, and so never ends within a stall
    settle_seconds: float = 0.5  # from the last caller's first token to the window
    ramp_seconds: float = 60  # the longest wait for that token, or for a process
    prompt_tokens: int = 128
    new_tokens: int = 128  # the mean; replies have from half to one and a half times as many
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})  # of SamplingParams
    adapters: Sequence[str] = ("",)  # handed to the callers in turn
    token_ids: range = range(2, 1000)
    seed: int = 0  # equal loads send equal prompts, so a repeat needs another seed to miss the prefix cache
    copies: bool = (
        False  # for a model that counts up: each prompt holds its reply, with one token in 20 wrong
    )

    def calls(self, caller: int) -> Iterator[Call]:
        """The first reply is cut short at random, as if the load had been running for long."""
        name = f"{self.seed} {self.callers} {self.prompt_tokens} {self.sampling} {caller}"
        name += " copying" if self.copies else ""
        draw, spread = random.Random(name), self.new_tokens // 2
        adapter = self.adapters[caller % len(self.adapters)]
        for number in count():
            length = draw.randint(self.new_tokens - spread, self.new_tokens + spread)
            prompt = draw.choices(self.token_ids, k=self.prompt_tokens)
            if self.copies:
                passage = range(prompt[0], prompt[0] + _CUE_TOKENS + length)
                prompt = [draw.choice(self.token_ids) if draw.random() < _MISCOPIED else n for n in passage]
                prompt += passage[:_CUE_TOKENS]
            yield Call(prompt, length if number else draw.randint(1, length), adapter, self.sampling)


@dataclass(frozen=True)
class SteadyFigures:
    """What arrived within the window. Latencies are in seconds."""

    seconds: float
    tokens: int
    first_token: Percentiles | None  # None if no reply began
    between_tokens: Percentiles
    mean_between_tokens: float
    client_busy: float  # the busiest load process's share of a core; near 1, the load is the limit

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @classmethod
    def of(cls, timelines: Sequence[Timeline], begin: float, end: float, client_busy: float) -> Self:
        tokens = sum(begin < arrival <= end for line in timelines for arrival in line.tokens)
        gaps = [b - a for line in timelines for a, b in pairwise(line.tokens) if begin < b <= end]
        begun = [line for line in timelines if line.tokens and begin < line.tokens[0] <= end]
        if not (between := Percentiles.of(gaps)):
            raise LoadError(f"no reply went on within the window of {end - begin:.1f} s")
        first = Percentiles.of([line.first_token_seconds for line in begun])
        return cls(end - begin, tokens, first, between, statistics.fmean(gaps), client_busy)


def steady_load(
    address: str, load: Load, watch: AbstractContextManager[Any] | None = None, processes: int | None = None
) -> SteadyFigures:
    """`address` is gRPC's HOST:PORT, or an OpenAI-compatible http://HOST:PORT. `watch` spans the window."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    processes = processes or min(-(-load.callers // _CALLERS_A_PROCESS), max(1, cores // 2))
    with ExitStack() as stack:
        workers = dict(stack.enter_context(_worker()) for _ in range(processes))
        _gather(workers, load.ramp_seconds, "start")  # so that all callers begin together
        for index, pipe in enumerate(workers):
            pipe.send((address, load, range(index, load.callers, processes)))
        _gather(workers, load.ramp_seconds, "get a first token for each caller")
        time.sleep(load.settle_seconds)
        with watch or nullcontext():
            before, begin = [cpu_seconds(worker) for worker in workers.values()], time.perf_counter()
            time.sleep(load.seconds)
            _tell(workers)
            _gather(workers, load.ramp_seconds, "get a reply's next token")
            end, after = time.perf_counter(), [cpu_seconds(worker) for worker in workers.values()]
        _tell(workers)
        timelines = [line for lines in _gather(workers, load.ramp_seconds, "stop") for line in lines]
    busiest = max(b - a for a, b in zip(before, after, strict=True))
    return SteadyFigures.of(timelines, begin, end, busiest / (end - begin))


@contextmanager
def _worker() -> Iterator[tuple[Connection, psutil.Process]]:
    """Not multiprocessing's spawn, which would import the main module again, and torch with it."""
    ours, theirs = Pipe()
    command, root = [sys.executable, "-c", _WORKER], Path(__file__).parents[2]
    with ours, subprocess.Popen(command, stdin=theirs.fileno(), cwd=root) as process:
        theirs.close()
        try:
            yield ours, psutil.Process(process.pid)
        finally:
            process.kill()


def _tell(pipes: Iterable[Connection]) -> None:
    for pipe in pipes:
        pipe.send(None)


def _gather(pipes: Iterable[Connection], seconds: float, aim: str) -> list[Any]:
    """One answer from each worker."""
    answers, deadline = [], time.monotonic() + seconds
    for pipe in pipes:
        if not pipe.poll(max(0, deadline - time.monotonic())):
            raise LoadError(f"the load did not {aim} within {seconds:.0f} s")
        try:
            answers.append(pipe.recv())
        except (EOFError, ConnectionError):
            raise LoadError("a load process died") from None
        if isinstance(answers[-1], LoadError):
            raise answers[-1]
    return answers


def work() -> None:
    """A load process. Its standard input is the pipe to its parent."""
    pipe = Connection(os.dup(0))
    pipe.send(None)
    try:
        asyncio.run(_run_callers(pipe, *pipe.recv()))
    except* Exception as errors:
        pipe.send(LoadError(f"a call failed: {errors.exceptions[0]}"))
        while True:  # until the parent has read the cause, and ends this process
            pipe.recv()


async def _run_callers(pipe: Connection, address: str, load: Load, callers: range) -> None:
    """Answers when each caller has a token, when the window may end, and then with the timelines."""
    timelines: list[Timeline] = []
    without_token, owes_gap = set(callers), False

    async def keep_calling(caller: int, stream: Stream) -> None:
        nonlocal owes_gap
        for call in load.calls(caller):
            timelines.append(timeline := Timeline())
            async for tokens in stream(call):
                timeline.note(tokens)
                if caller in without_token and tokens:
                    without_token.remove(caller)
                    if not without_token:
                        pipe.send(None)
                elif owes_gap and tokens and len(timeline.tokens) > 1:
                    owes_gap = False
                    pipe.send(None)
            if len(timeline.tokens) != call.new_tokens:
                raise LoadError(f"it gave {len(timeline.tokens)} of {call.new_tokens} tokens")

    async with open_streams(address, len(callers)) as streams, asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_calling(*pair)) for pair in zip(callers, streams, strict=True)]
        await _order(pipe)
        owes_gap = True
        await _order(pipe)
        for task in tasks:
            task.cancel()
    pipe.send(timelines)


async def _order(pipe: Connection) -> None:
    """Waits for the parent's next message. If the parent has died, this raises and so ends the load."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe, readable.set)
    await readable.wait()
    loop.remove_reader(pipe)
    pipe.recv()
