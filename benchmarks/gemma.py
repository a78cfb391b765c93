"""The 16-bit row on random weights of Gemma 3 270M's shape: wide heads, windows and a huge vocabulary."""

import argparse
from collections.abc import Iterator

from benchmarks.contest import contestants, row_name
from benchmarks.results import Results
from benchmarks.throughput import lead_table, peer_capacity
from benchmarks.workload import measure


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    rates = Results("tokens/s, Gemma 3 270M's shape")
    skip = [row_name(16, "OpenVINO GenAI")]  # its exporter refuses Gemma 3 with transformers above 5.0
    with contestants(str(options.gemma_model), options.peers, 16, *peer_capacity(options), skip) as systems:
        measure({name: system.burst for name, system in systems.items()}, options, rates)
    yield from (rates, lead_table(rates, [16]))
