"""Our engine beside others, on bursts. Each is called directly, so that none pays for an RPC."""

from benchmarks.gpu.engines import BATCHING, GENERATE, OURS, VLLM
from benchmarks.gpu.run import Run, alone
from benchmarks.gpu.timing import time_engine
from benchmarks.results import Results, streams_column


def peers(run: Run) -> None:
    rates = Results(f"tokens/s in a burst, {run.shape}")
    for name in (OURS, GENERATE, BATCHING, *[VLLM] * run.options.vllm):
        try:
            timings = alone(time_engine, name, run.model.folder, run.options)
        except Exception as error:
            run.fail(f"{name} raised {error!r:.500}")
            continue
        if name == OURS:
            run.check_path(name, timings.note)
        elif timings.note:
            print(f"{name}: {timings.note}.")
        for streams, values in timings.rates.items():
            for rate in values:
                rates.add(name, streams_column(streams), rate)
    print(f"\n{rates.table()}\n")
    most = max(run.options.streams)
    for peer, streams, target in ((GENERATE, 1, "3x"), (BATCHING, most, "1.5x at 64"), (VLLM, most, "none")):
        if {OURS, peer} <= rates.rounds.keys() and (column := streams_column(streams)) in rates.columns:
            lead = rates.median(OURS, column) / rates.median(peer, column)
            print(f"At {column}: {lead:.2f}x {peer}. Target: {target}.")
