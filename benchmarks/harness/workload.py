"""Output tokens a second, prefill included, for bursts of distinct random prompts."""

import argparse
import random
from collections.abc import Sequence

from benchmarks.harness.results import Results, streams_column
from benchmarks.harness.systems import Burst
from tokenwire._load.figures import Timeline

PROMPT_TOKENS = 128
NEW_TOKENS = 64
# Ordinary tokens in any real vocabulary.
_TOKEN_IDS = range(1000, 30000)
# One stream ends so soon that a moment's noise decides a round, so it gets more of them.
_EXTRA_ROUNDS_ALONE = 4
_draw = random.Random(0)


def workload_parser(description: str | None, streams: list[int] | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True)
    if streams:
        parser.add_argument("--streams", type=int, nargs="+", default=streams)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    return parser


def new_prompts(count: int, tokens: int) -> list[list[int]]:
    """No prompt is seen twice, so no cache helps."""
    return [_draw.choices(_TOKEN_IDS, k=tokens) for _ in range(count)]


def complete(burst: Burst, prompts: list[list[int]], new_tokens: int) -> list[Timeline]:
    timelines = burst(prompts, new_tokens)
    if (counts := [len(timeline.tokens) for timeline in timelines]) != [new_tokens] * len(prompts):
        raise SystemExit(f"a burst gave {counts} tokens, not {new_tokens} each")
    return timelines


def tokens_per_second(timelines: Sequence[Timeline]) -> float:
    seconds = max(line.tokens[-1] for line in timelines) - min(line.sent for line in timelines)
    return sum(len(line.tokens) for line in timelines) / seconds


def decode_rate(timeline: Timeline) -> float:
    """Tokens a second after the first."""
    return (len(timeline.tokens) - 1) / (timeline.tokens[-1] - timeline.tokens[0])


def measure(bursts: dict[str, Burst], options: argparse.Namespace, results: Results) -> Results:
    for burst in bursts.values():
        burst(new_prompts(4, options.prompt_tokens), 4)  # warm-up
    # Systems take turns, so that a noisy minute falls on all of them.
    for streams in options.streams:
        for _ in range(options.rounds + _EXTRA_ROUNDS_ALONE * (streams == 1)):
            for name, burst in bursts.items():
                prompts = new_prompts(streams, options.prompt_tokens)
                rate = tokens_per_second(complete(burst, prompts, options.new_tokens))
                results.add(name, streams_column(streams), rate)
    return results
