"""The 16-bit row on random weights of Llama 3.2 1B's shape, and its decoding against memory bandwidth."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.contest import OURS, contestants, row_name
from benchmarks.results import Results
from benchmarks.throughput import lead_table, peer_capacity
from benchmarks.workload import complete, decode_rate, measure, new_prompts
from tokenwire_server.config.resources import compute_threads


def _read_bytes_per_second() -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(__file__).with_name("bandwidth.cpp"), Path(folder) / "bandwidth"
        subprocess.run(["c++", "-O2", "-march=native", "-pthread", source, "-o", probe], check=True)
        return float(subprocess.check_output([probe, str(compute_threads())]))


def _beaten_types(out: Path) -> list[str]:
    """llama.cpp's 16-bit types that were its slower one in every cell of the small model's table."""
    if not (path := out / "throughput.json").exists():
        return []
    rounds = json.loads(path.read_text())["tokens/s"]
    types = {row: cells for row, cells in rounds.items() if row.startswith(row_name(16, "llama.cpp"))}
    columns = {column for cells in types.values() for column in cells}
    winners = {max((median(cells[column]), row) for row, cells in types.items())[1] for column in columns}
    return [row for row in types if row not in winners]


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    # Half the lengths: that tries other lengths too, and a round still takes minutes.
    lengths = {"prompt_tokens": options.prompt_tokens // 2, "new_tokens": options.new_tokens // 2}
    options = argparse.Namespace(**vars(options) | lengths)
    rates, memory = Results("tokens/s, 1B model"), Results("1B model, one stream")
    # The embedding is the head, so a token reads every weight once.
    weight_bytes = sum(path.stat().st_size for path in options.larger_model.glob("*.safetensors"))
    model, skip = str(options.larger_model), _beaten_types(options.out)
    with contestants(model, options, 16, *peer_capacity(options), skip) as systems:
        measure({name: system.burst for name, system in systems.items()}, options, rates)
        for _ in range(options.rounds):
            prompts = new_prompts(1, options.prompt_tokens)
            (timeline,) = complete(systems[row_name(16, OURS)].burst, prompts, options.new_tokens)
            memory.add("decoding", "GB/s", decode_rate(timeline) * weight_bytes / 1e9)
            memory.add("a loop that only reads", "GB/s", _read_bytes_per_second() / 1e9)
    ours, most = (memory.median(row, "GB/s") for row in memory.rounds)
    yield from (rates, lead_table(rates, [16]), memory, f"Decoding uses {ours / most:.0%} of the bandwidth.")
