"""Gemma 3, a gated delta hybrid and a mixture of experts beside llama.cpp, on random weights."""

import argparse
from collections.abc import Iterator

from benchmarks.harness.results import Results
from benchmarks.harness.workload import measure
from benchmarks.parts.contest import contestants, row_name
from benchmarks.parts.throughput import lead_table, peer_capacity

# The folders that random_models saves, and the widths of weights to run.
_MODELS = {"random-gemma3-270m": [16], "random-qwen3.5-0.8b": [16, 4], "random-qwen3-moe-1b": [16, 4]}
_MOST_STREAMS = 8


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    streams = [count for count in options.streams if count <= _MOST_STREAMS]
    options = argparse.Namespace(**vars(options) | {"streams": streams})
    _, slot_tokens = peer_capacity(options)
    for name, widths in _MODELS.items():
        rates, model = Results(f"tokens/s, {name}"), str(options.peers / "models" / name)
        for bits in widths:
            skip = [row_name(bits, "OpenVINO GenAI")]
            with contestants(model, options, bits, _MOST_STREAMS, slot_tokens, skip) as systems:
                measure({row: system.burst for row, system in systems.items()}, options, rates)
        yield from (rates, lead_table(rates, widths))
