"""Output tokens a second, prefill included, for bursts of distinct random prompts."""

import argparse
import random
import statistics
import sys
import time

from benchmarks.systems import Burst

# Ordinary tokens in any real vocabulary.
_TOKEN_IDS = range(1000, 30000)

# system -> streams -> one rate for each round
Rates = dict[str, dict[int, list[float]]]


def workload_parser(description: str | None, streams: list[int]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True)
    parser.add_argument("--streams", type=int, nargs="+", default=streams)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    return parser


def measure(bursts: dict[str, Burst], options: argparse.Namespace) -> Rates:
    draw = random.Random(0)

    def new_prompts(count: int) -> list[list[int]]:
        return [draw.choices(_TOKEN_IDS, k=options.prompt_tokens) for _ in range(count)]

    for burst in bursts.values():
        burst(new_prompts(4), 4)  # warm-up
    rates: Rates = {name: {streams: [] for streams in options.streams} for name in bursts}
    # Systems take turns, so that a noisy minute falls on all of them. No prompt is seen twice.
    for streams in options.streams:
        for turn in range(options.rounds):
            prompts = new_prompts(streams)
            for name, burst in bursts.items():
                if name.startswith("generate") and turn and streams > 1:
                    continue  # a burst takes it minutes, which already evens out the noise
                started = time.perf_counter()
                counts = burst(prompts, options.new_tokens)
                rate = sum(counts) / (time.perf_counter() - started)
                if counts != [options.new_tokens] * streams:
                    raise SystemExit(f"{name} gave {counts} tokens, not {options.new_tokens} each")
                rates[name][streams].append(rate)
                print(f"{streams:3} streams  {name:24} {rate:7.1f} tokens/s", file=sys.stderr)
    return rates


def table(rates: Rates) -> str:
    """Markdown: each system's median with its range, then the first system's ratio to it."""
    first = next(iter(rates))
    streams = list(next(iter(rates.values())))
    medians = {name: [statistics.median(cell) for cell in cells.values()] for name, cells in rates.items()}
    rows = [
        ["tokens/s at streams", *map(str, streams), f"{first} / this"],
        ["---"] * (len(streams) + 2),
    ]
    for name, cells in rates.items():
        figures = [
            f"{statistics.median(cell):.1f}" + (f" ({min(cell):.1f}-{max(cell):.1f})" if cell[1:] else "")
            for cell in cells.values()
        ]
        ratios = [f"{ours / theirs:.2f}x" for ours, theirs in zip(medians[first], medians[name], strict=True)]
        rows.append([name, *figures, "" if name == first else ", ".join(ratios)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
