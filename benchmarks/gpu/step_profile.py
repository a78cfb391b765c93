"""Where one step's time goes on the device: a decode step at each load, and one with a prefill."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu.options import read_options, saved_model, shape_of
from benchmarks.gpu.servers import fell_back
from benchmarks.harness.results import markdown, streams_column
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.startup.selection import start_backend

_PROMPT_TOKENS, _POSITION = 128, 192  # the middle of a reply under the steady loads
_SHOWN_KERNELS = 12
_NAME_WIDTH = 90


def profile(name: str, options: argparse.Namespace) -> list[str]:
    """Prints a table for each step of the base model in `name`, nf4 or bfloat16. Returns the failures."""
    config = Config(
        str(saved_model(options).folder),
        runner="torch",
        device=options.device,
        quantize="nf4" if name == "nf4" and not shape_of(options).is_nf4 else "auto",
        max_running=max(options.streams),
    )
    started = start_backend(config)
    started.backend.close()  # this thread runs the steps
    reason = started.execution.reason
    failures = [f"{name} fell back: {reason}"] if fell_back(reason, options.device) else []
    runner: Any = started.host
    for title, batch in _batches(sorted(options.streams)):
        with torch.inference_mode():
            if runner.graphs and runner.graphs.run(batch) is None:
                failures.append(f"{name} has no graph for {title}")
        print(f"\n{_table(f'{name}, {title}', runner, batch, options.device)}\n")
    return failures


def _batches(loads: list[int]) -> Iterator[tuple[str, Batch]]:
    most, width = loads[-1], blocks_for(_POSITION + 1)
    decoding = [Span([2], _POSITION, range(n * width, (n + 1) * width), 1) for n in range(most)]
    for streams in loads:
        yield streams_column(streams), Batch.of(decoding[:streams])
    prefill = Span([2] * _PROMPT_TOKENS, 0, decoding[-1].blocks, 1)
    yield f"{streams_column(most)}, one in prefill", Batch.of([*decoding[:-1], prefill])


def _table(title: str, runner: Any, batch: Batch, device: str) -> str:
    """On a CPU it lists torch's operators instead of kernels."""
    runner.run(batch).fetch(0, 1)
    with torch.profiler.profile() as profiler:
        runner.run(batch).fetch(0, 1)
    kind = torch.device(device).type.upper()
    launches, microseconds = Counter[str](), Counter[str]()
    for event in profiler.events():
        if event.device_type.name == kind:
            launches[event.name] += 1
            microseconds[event.name] += event.time_range.elapsed_us()
    if not launches:
        raise RuntimeError("the profiler saw nothing run on the device")
    rows = [(name[:_NAME_WIDTH], launches[name], us) for name, us in microseconds.most_common(_SHOWN_KERNELS)]
    rows.append(("all", launches.total(), microseconds.total()))
    return markdown(
        [(title, "launches", "ms"), *((name, str(n), f"{us / 1000:.3f}") for name, n, us in rows)]
    )


if __name__ == "__main__":
    sys.exit("\n".join(profile(sys.argv[1], read_options(sys.argv[2:]))) or None)
