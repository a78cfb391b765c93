"""What is timed inside each engine's own process."""

import argparse
import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.engines import ENGINES
from benchmarks.gpu.models import TOKEN_IDS

_COPIED_BYTES = 2**30  # far more than any cache holds


@dataclass(frozen=True)
class Timings:
    note: str
    rates: dict[int, list[float]]  # output tokens a second, prefill included, by the number of streams


def time_engine(name: str, folder: Path, options: argparse.Namespace) -> Timings:
    """Every engine gets the same prompts, and none of them twice."""
    draw, new_tokens = random.Random(0), options.new_tokens
    with ENGINES[name](folder, options.device, max(options.streams)) as engine:

        def seconds(streams: int, tokens: int) -> float:
            prompts = [draw.choices(TOKEN_IDS, k=options.prompt_tokens) for _ in range(streams)]
            started = time.perf_counter()
            if (counts := engine.burst(prompts, tokens)) != [tokens] * streams:
                raise RuntimeError(f"a burst gave {counts} tokens, not {tokens} each")
            return time.perf_counter() - started

        def rounds(streams: int, tokens: int) -> list[float]:
            seconds(streams, tokens)  # some engines compile or capture when they first meet a shape
            return [seconds(streams, tokens) for _ in range(options.rounds)]

        times = {streams: rounds(streams, new_tokens) for streams in options.streams}
    return Timings(engine.note, {n: [n * new_tokens / t for t in times[n]] for n in options.streams})


def copied_bytes_per_second(device: str) -> float:
    """The best of several copies, counting the bytes read and the bytes written."""
    source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device=device)
    target, times, copies = torch.empty_like(source), [], 1 if device == "cpu" else 50
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return 2 * copies * _COPIED_BYTES / min(times)
