"""What sampling costs beside greedy decoding, at the most streams."""

import argparse
from collections.abc import Iterator
from typing import Any

from benchmarks.harness.results import Results
from benchmarks.harness.systems import grpc_burst, tokenwire_server
from benchmarks.harness.workload import measure
from benchmarks.parts.contest import quantize_flag, row_name

# Without top-k, which would leave top-p almost nothing to do.
_SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "top_k": 0}


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    results = Results("tokens/s")
    # Drift outweighs what sampling costs, so bursts are short and many, with as much prefill as usual.
    lengths = {"prompt_tokens": options.prompt_tokens // 4, "new_tokens": options.new_tokens // 4}
    turns = {"streams": [max(options.streams)], "rounds": 5 * options.rounds}
    busiest = argparse.Namespace(**vars(options) | lengths | turns)
    shares = []
    for bits in options.bits:
        greedy, sampled = row_name(bits, "greedy"), row_name(bits, "sampled")
        with tokenwire_server(
            options.model, "--quantize", quantize_flag(bits, options), "--speculation", "off"
        ) as ours:
            measure({greedy: ours.burst, sampled: grpc_burst(ours.address, **_SAMPLING)}, busiest, results)
        (column,) = results.columns
        shares.append(f"{results.paired_ratio((sampled, column), (greedy, column)):.0%} ({bits}-bit)")
    yield from (results, f"Sampling keeps {', '.join(shares)} of greedy throughput.")
