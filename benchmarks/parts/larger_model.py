"""The 4-bit row on a larger model at other lengths, and its 16-bit decoding against memory bandwidth."""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.results import Results
from benchmarks.harness.systems import tokenwire_server
from benchmarks.harness.workload import complete, decode_rate, measure, new_prompts
from benchmarks.parts.contest import contestants
from benchmarks.parts.throughput import lead_table, peer_capacity
from benchmarks.parts.weights import weight_bytes
from tokenwire_server.config.resources import compute_threads


def _read_bytes_per_second() -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(__file__).with_name("bandwidth.cpp"), Path(folder) / "bandwidth"
        subprocess.run(["c++", "-O2", "-march=native", "-pthread", source, "-o", probe], check=True)
        return float(subprocess.check_output([probe, str(compute_threads())]))


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    # Shorter: that tries other lengths too, and a round still takes minutes.
    lengths = {"prompt_tokens": options.prompt_tokens * 3 // 8, "new_tokens": options.new_tokens * 3 // 8}
    options = argparse.Namespace(**vars(options) | lengths)
    rates, memory = Results("tokens/s, larger model"), Results("16-bit, one stream")
    with contestants(options.larger_model, options, 4, *peer_capacity(options)) as systems:
        measure({name: system.burst for name, system in systems.items()}, options, rates)
    # The embedding is the head, so a token reads every weight once.
    size = weight_bytes(options.larger_model, 16)
    with tokenwire_server(options.larger_model, "--speculation", "off") as ours:
        for _ in range(options.rounds):
            (timeline,) = complete(ours.burst, new_prompts(1, options.prompt_tokens), options.new_tokens)
            memory.add("decoding", "GB/s", decode_rate(timeline) * size / 1e9)
            memory.add("a loop that only reads", "GB/s", _read_bytes_per_second() / 1e9)
    used, most = (memory.median(row, "GB/s") for row in memory.rounds)
    yield from (rates, lead_table(rates, [4]), memory, f"Decoding uses {used / most:.0%} of the bandwidth.")
