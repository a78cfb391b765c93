"""Measures the server on a GPU, on random weights. It prints as it goes, and a fallback is a failure."""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.models import SHAPES, SavedModel
from benchmarks.gpu.peers import peers
from benchmarks.gpu.run import Run, alone
from benchmarks.gpu.serving import serving, start
from benchmarks.gpu.step_profile import profile

_PARTS = {"start": start, "serving": serving, "profile": profile, "peers": peers}


def _read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=["serving", "profile", "peers"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["llama-3.1-8b"])
    parser.add_argument("--models", type=Path, help="a folder that keeps the random models for later runs")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="two narrow layers, to try this script")
    parser.add_argument("--vllm", action="store_true", help="add vLLM to the peers")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; to try the script without one, give --device cpu --tiny")
    return options


def _measure(run: Run) -> None:
    if not run.model.is_whole:
        alone(run.model.save, run.shape, run.options.device, run.options.tiny)
    for part in run.options.parts:
        try:
            _PARTS[part](run)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            run.fail(f"{part} raised {error!r:.200}")


def main() -> None:
    options = _read_options()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ["PYTHONUNBUFFERED"] = "1"  # for the processes that it starts
    device = "a CPU" if options.device == "cpu" else alone(torch.cuda.get_device_name, options.device)
    size = ", at a tiny size that says nothing of speed" if options.tiny else ""
    print(f"On {device}, with torch {torch.__version__} and transformers {transformers.__version__}{size}.")
    failures: list[str] = []
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.models or Path(scratch)) / (shape + "-tiny" * options.tiny)
            _measure(Run(shape, SavedModel(folder), options, failures))
    if failures:
        sys.exit("\n".join(["These failed:", *failures]))


if __name__ == "__main__":
    main()
