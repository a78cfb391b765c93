"""Where one step's time goes on the device: a decode step at each load, and one with a prefill."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu.run import QUANTIZATIONS, Run, alone
from benchmarks.results import markdown, streams_column
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.startup.selection import start_backend

_SHOWN_KERNELS = 12
_NAME_WIDTH = 90


def profile(run: Run) -> None:
    for name in QUANTIZATIONS:
        run.failures.extend(alone(_profile_alone, Run(run.shape, run.model, run.options, []), name))


def _profile_alone(run: Run, name: str) -> list[str]:
    device, most = run.options.device, max(run.options.streams)
    config = Config(
        str(run.model.folder), runner="torch", device=device, quantize=QUANTIZATIONS[name], max_running=most
    )
    started = start_backend(config)
    started.backend.close()  # this thread runs the steps
    run.check_path(name, started.execution.reason)
    runner: Any = started.host
    for title, batch in _batches(run):
        with torch.inference_mode():
            if runner.graphs and runner.graphs.run(batch) is None:
                run.fail(f"{name} has no graph for {title}")
        print(f"\n{_table(f'{name}, {title}', runner, batch, device)}\n")
    return run.failures


def _batches(run: Run) -> Iterator[tuple[str, Batch]]:
    prompt, most = run.options.prompt_tokens, max(run.options.streams)
    position = prompt + run.options.new_tokens // 2
    width = blocks_for(position + 1)
    decoding = [Span([2], position, range(n * width, (n + 1) * width), 1) for n in range(most)]
    for streams in run.options.streams:
        yield streams_column(streams), Batch.of(decoding[:streams])
    prefill = Span([2] * prompt, 0, decoding[-1].blocks, 1)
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
