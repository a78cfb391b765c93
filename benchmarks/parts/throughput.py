"""The native runner beside its peers, at each width of weights and number of streams."""

import argparse
import statistics
from collections.abc import Iterator

from benchmarks.harness.results import Results, markdown
from benchmarks.harness.workload import measure
from benchmarks.parts.chart import draw_chart
from benchmarks.parts.contest import contestants, lead

_LEAST_SLOT_TOKENS = 512


def peer_capacity(options: argparse.Namespace) -> tuple[int, int]:
    """llama.cpp's slots, and the tokens in each."""
    return max(32, *options.streams), max(
        _LEAST_SLOT_TOKENS, 2 * (options.prompt_tokens + options.new_tokens)
    )


def lead_table(rates: Results, widths: list[int]) -> str:
    leads = {bits: [lead(rates, bits, column) for column in rates.columns] for bits in widths}
    body = [[f"{bits}-bit", *(f"{ratio:.2f}x" for ratio in row)] for bits, row in leads.items()]
    ratios = [ratio for row in leads.values() for ratio in row]
    summary = f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x."
    return f"{markdown([['lead over the faster peer', *rates.columns], *body])}\n\n{summary}"


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    rates, costs = Results("tokens/s"), Results("cost")
    for bits in options.bits:
        with contestants(options.model, options, bits, *peer_capacity(options)) as systems:
            measure({name: system.burst for name, system in systems.items()}, options, rates)
            for name, system in systems.items():
                costs.add(name, "memory, MB", system.memory() / 1e6)
                costs.add(name, "start-up, s", system.start_seconds)
    yield from (rates, lead_table(rates, options.bits), costs)
    draw_chart(rates, options.bits, options.model, options.out / "throughput.svg")
