"""The share of the time that a simulated device is busy, under steady callers who use eight LoRAs."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.engine import simulated_engine
from benchmarks.engine.commits import ROOT
from benchmarks.engine.cpu_time import ENGINE, counting_cpu
from benchmarks.engine.tiny_model import TOKEN_IDS, tiny_model
from benchmarks.harness.results import Results
from benchmarks.harness.steady_load import Load, steady_load
from benchmarks.harness.systems import tokenwire_server

_CALLERS = (64, 256)
_SAMPLINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 1, "top_k": 0, "top_p": 0.9},
}
_SERVE = f"from tokenwire_server.__main__ import main; main({simulated_engine.__name__!r})"


@contextmanager
def _counting(steps_file: Path, process_id: int, steps: list[int], seconds: list[float]) -> Iterator[None]:
    with counting_cpu(process_id, seconds):
        before = np.fromfile(steps_file, np.int64)[0]
        yield
        steps.append(int(np.fromfile(steps_file, np.int64)[0] - before))


def report(options: argparse.Namespace) -> Iterator[Results]:
    model, steps_file = tiny_model(options.scratch), options.scratch / "steps"
    np.zeros(1, np.int64).tofile(steps_file)
    variables = [f"{simulated_engine.STEPS_VARIABLE}={steps_file}", f"PYTHONPATH={ROOT}"]
    flags = [
        "--device=cpu",
        "--runner=torch",
        "--dtype=float32",
        "--threads=1",
        f"--max-running={max(_CALLERS)}",
    ]
    flags += [f"--adapter={name}={folder}" for name, folder in model.loras.items()]
    results = Results(f"steps of {1000 * simulated_engine.STEP_SECONDS:g} ms")
    with tokenwire_server(
        str(model.folder), *flags, command=["env", *variables, sys.executable, "-c", _SERVE]
    ) as server:
        for callers in _CALLERS:
            for kind, sampling in _SAMPLINGS.items():
                for seed in range(options.rounds):
                    load = Load(
                        callers,
                        options.seconds,
                        sampling=sampling,
                        adapters=[*model.loras],
                        token_ids=TOKEN_IDS,
                        seed=seed,
                    )
                    steps, seconds = list[int](), list[float]()
                    figures = steady_load(
                        server.address, load, _counting(steps_file, server.process_id, steps, seconds)
                    )
                    busy = steps[0] * simulated_engine.STEP_SECONDS / figures.seconds
                    results.add(row := f"{callers} callers, {kind}", "device busy, %", 100 * busy)
                    results.add(row, "tokens/s", figures.tokens_per_second)
                    results.add(row, ENGINE, 1e6 * seconds[-1] / figures.tokens)
    yield results
