"""Checks and measures the GPU path in stages, the most telling first. A skip or a fallback is a failure."""

import argparse
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from scripts.gpu_check.kit import ROOT
from scripts.gpu_check.stages import PASSED, Stage, run_stages

_NAMES = ("start", "contract", "serving", "profile", "kernels")
_MOST_TEST_PROCESSES = 6
# A rehearsal imports every test, and runs one for each package of the kit that is imported late.
_REHEARSED_CONTRACT = "torch and (quantizing_on_loading or pydantic_model) or hold_up_no_other_key"
_REHEARSED_KERNELS = "test_a_served_qlora_runs_in_the_graphs"
_REHEARSED_LOAD = (
    "--device",
    "cpu",
    "--tiny",
    "--streams",
    "1",
    "4",
    "--prompt-tokens",
    "16",
    "--new-tokens",
    "8",
)


def _stages(models: Path, rehearse: bool) -> dict[str, Stage]:
    bench = [sys.executable, "-m", "benchmarks.gpu", "--models", str(models), *_REHEARSED_LOAD * rehearse]
    pytest = [sys.executable, "-m", "pytest", "-p", "tests.strict", "-p", "no:cacheprovider"]
    processes = min(_MOST_TEST_PROCESSES, (os.cpu_count() or 1) // 2)
    if processes > 1 and find_spec("xdist") and not rehearse:
        pytest += ["--numprocesses", str(processes), "--dist", "loadfile"]

    def tests(*paths: str, rehearsed: str, stand_in: str) -> Stage:
        # -v names each test as it ends, so that a stage that is stopped still shows what failed.
        command = [*pytest, "-v", *paths, *("-k", rehearsed) * rehearse]
        return Stage(command, {"TEST_GPU": stand_in if rehearse else "cuda", "OMP_NUM_THREADS": "1"})

    return {
        **{part: Stage([*bench, "--parts", part]) for part in ("start", "serving", "profile")},
        "contract": tests("tests/contract", rehearsed=_REHEARSED_CONTRACT, stand_in=""),
        # Compiling ahead of time needs no card.
        "kernels": tests(
            "tests/gpu",
            "--ignore=tests/gpu/test_compiling.py",
            rehearsed=_REHEARSED_KERNELS,
            stand_in="simulated",
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--out", type=Path, default=ROOT / ".build" / "gpu-results", help="for the logs")
    parser.add_argument("--models", type=Path, default=ROOT / ".build" / "gpu-models", help="needs 17 GB")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with tiny models and a few tests")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the running stage is ended too
    stages = _stages(options.models, options.rehearse)
    outcomes = run_stages({name: stages[name] for name in options.stages}, options.out)
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    print(f"The logs are in {options.out}.")
    sys.exit(any(outcome != PASSED for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
