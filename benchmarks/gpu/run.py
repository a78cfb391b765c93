"""What the parts of the benchmark share: a model, the options, and the list of failures."""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

from benchmarks.gpu.models import SavedModel

QUANTIZATIONS = {"bfloat16": "auto", "nf4": "nf4"}  # by the name of a row, the value of --quantize


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a process of its own, which gives all of the card back."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@dataclass(frozen=True)
class Run:
    shape: str
    model: SavedModel
    options: argparse.Namespace
    failures: list[str]

    def fail(self, problem: str) -> None:
        """Note a failure and go on, since the other figures are still worth having."""
        self.failures.append(f"{self.shape}: {problem}")
        print(f"FAILED: {problem}")

    def check_path(self, name: str, reason: str) -> None:
        """Fail unless the backend's reason is that of the fastest path, with no fallback after it."""
        print(f"{name}: {reason}.")
        fastest = "torch runner" if self.options.device == "cpu" else "CUDA graphs"
        if fastest not in reason or ";" in reason:
            self.fail(f"{name} fell back: {reason}")
