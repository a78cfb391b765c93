"""The CPU time that a token takes in each of the server's processes, at 256 streams."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.engine.commits import OURS
from benchmarks.engine.tiny_model import TOKEN_IDS, tiny_model
from benchmarks.harness.processes import cpu_seconds, processes_of
from benchmarks.harness.results import Results
from benchmarks.harness.steady_load import Load, steady_load
from benchmarks.harness.systems import SERVER, tokenwire_server

_STREAMS = 256
_SAMPLINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_k": 50},
}
ENGINE, ALL = "the engine's process, µs", "all processes, µs"


@contextmanager
def counting_cpu(process_id: int, seconds: list[float]) -> Iterator[None]:
    """Adds the CPU seconds that each of a server's processes takes meanwhile. The engine's is the last."""
    before = {process: cpu_seconds(process) for process in processes_of(process_id)}
    yield
    seconds += [cpu_seconds(process) - start for process, start in before.items()]


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    flags = (
        str(tiny_model(options.scratch).folder),
        "--device=cpu",
        f"--max-running={_STREAMS}",
        "--threads=1",
    )
    results, commands = Results("for each token"), {options.against: options.earlier, OURS: SERVER}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(tokenwire_server(*flags, command=c)) for name, c in commands.items()
        }
        for kind, sampling in _SAMPLINGS.items():
            for seed in range(options.rounds):
                load = Load(_STREAMS, options.seconds, sampling=sampling, token_ids=TOKEN_IDS, seed=seed)
                for name, server in servers.items():
                    seconds: list[float] = []
                    figures = steady_load(server.address, load, counting_cpu(server.process_id, seconds))
                    results.add(row := f"{kind}, {name}", ENGINE, 1e6 * seconds[-1] / figures.tokens)
                    results.add(row, ALL, 1e6 * sum(seconds) / figures.tokens)
                    results.add(row, "tokens/s", figures.tokens_per_second)
    yield results
    for kind in _SAMPLINGS:
        share = results.paired_ratio((f"{kind}, {OURS}", ENGINE), (f"{kind}, {options.against}", ENGINE))
        yield f"The engine's process takes {share:.0%} of the time that it took at {options.against}, {kind}."
