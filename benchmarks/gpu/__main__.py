"""Measures our engine beside `generate`, transformers' continuous batching and vLLM, on random weights."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.engines import BATCHING, ENGINES, GENERATE, OURS, VLLM
from benchmarks.gpu.models import SHAPES, save_random_model
from benchmarks.gpu.timing import copied_bytes_per_second, time_engine
from benchmarks.results import Results, streams_column


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, which gives all of the card back."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _report(shape: str, options: argparse.Namespace, failures: list[str]) -> Iterator[str]:
    rates, decoding = Results(f"tokens/s, {shape}"), Results(f"one stream, {shape}")
    with tempfile.TemporaryDirectory() as folder:
        weight_bytes = _alone(save_random_model, Path(folder), shape, options.device, options.tiny)
        for name in ENGINES:
            try:
                timings = _alone(time_engine, name, Path(folder), options)
            except ModuleNotFoundError as error:
                yield f"Skipped {name}: it needs the package {error.name}."
                continue
            except Exception as error:  # the others' figures are still worth having
                failures.append(f"{name} on {shape}")
                yield f"{name} failed: {error!r:.500}"
                continue
            if timings.note:
                yield f"{name}: {timings.note}."
            for streams, values in timings.rates.items():
                for rate in values:
                    rates.add(name, streams_column(streams), rate)
            for rate in timings.decode_rates:
                decoding.add(name, "GB/s of weights", rate * weight_bytes / 1e9)
    yield from (rates.table(), decoding.table())
    if OURS not in rates.rounds:
        return
    most = max(options.streams)
    for peer, streams, target in ((GENERATE, 1, "3x"), (BATCHING, most, "1.5x at 64"), (VLLM, most, "none")):
        if peer in rates.rounds and (column := streams_column(streams)) in rates.columns:
            lead = rates.median(OURS, column) / rates.median(peer, column)
            yield f"At {column}: {lead:.2f}x {peer}. Target: {target}."
    bandwidth = _alone(copied_bytes_per_second, options.device) / 1e9
    share = decoding.median(OURS, "GB/s of weights") / bandwidth
    yield f"One stream decodes at {share:.0%} of the {bandwidth:.0f} GB/s that a copy moves. Target: 70%."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="two narrow layers, to try this script")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; to try the script without one, give --device cpu --tiny")
    device = "a CPU" if options.device == "cpu" else _alone(torch.cuda.get_device_name, options.device)
    size = ", at a tiny size that says nothing of speed" if options.tiny else ""
    print(f"On {device}, with torch {torch.__version__} and transformers {transformers.__version__}{size}.")
    failures: list[str] = []
    for shape in options.shapes:
        for finding in _report(shape, options, failures):
            print(f"\n{finding}", flush=True)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
