"""Measures the server on a GPU beside vLLM, within a time limit. See docs/contributing.md."""

import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version

from benchmarks.gpu.options import read_options, shape_of
from benchmarks.gpu.run import Run
from benchmarks.gpu.serving import serving


@dataclass(frozen=True)
class Part:
    measure: Callable[[Run], None]
    seconds: float  # what the earlier parts leave for it


def _profile(run: Run) -> None:
    run.make_model()
    for name in ["nf4"] if shape_of(run.options).is_nf4 else ["nf4", "bfloat16"]:
        with run.attempt(f"the profile of {name}"):
            run.python("-m", "benchmarks.gpu.step_profile", name, *sys.argv[1:])


def _sweep(run: Run) -> None:
    size = ["--tiny"] if run.options.tiny else []
    run.python("-m", "benchmarks.gpu.four_bit_sweep", f"--device={run.options.device}", *size)


_PARTS = {"serving": Part(serving, 300), "sweep": Part(_sweep, 45), "profile": Part(_profile, 120)}


def main() -> None:
    options = read_options(parts=_PARTS)
    run = Run(options, time.monotonic() + options.limit)
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the servers are ended too
    size = ", cut to a size that says nothing of speed" if options.tiny else ""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "bitsandbytes"))
    run.say(f"The shape of {options.shape}{size}, with {packages}.")
    for index, name in enumerate(options.parts):
        kept = sum(_PARTS[later].seconds for later in options.parts[index + 1 :])
        with run.attempt(name):
            _PARTS[name].measure(replace(run, deadline=run.deadline - kept))
    run.say(f"It took {options.limit - run.seconds_left:.0f} s. The figures and logs are in {options.out}.")
    if run.failures:
        run.say("\n".join(["These failed:", *run.failures]))
        sys.exit(1)


if __name__ == "__main__":
    main()
