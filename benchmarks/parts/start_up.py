"""A restart's time to its first reply and its memory then, beside a process that only imports a tokenizer."""

import argparse
import compileall
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import tokenwire
import tokenwire_server as package
from benchmarks.harness.results import Results
from benchmarks.harness.systems import tokenwire_server
from benchmarks.parts.contest import quantize_flag
from benchmarks.parts.weights import folder_of, weight_bytes

# It leaves at once, as the server's time has no exit in it either.
_IMPORT = "from transformers import AutoTokenizer; import os; os._exit(0)"
_EXTRA_ROUNDS = 2


def _import_seconds() -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", _IMPORT], check=True)
    return time.monotonic() - started


def _first_reply(folder: str, kind: str) -> tuple[float, int, int]:
    """Seconds, resident bytes, and those of them that are not pages of files."""
    started = time.monotonic()
    with tokenwire_server(folder, "--quantize", kind) as server, tokenwire.Client(server.address) as client:
        client.generate("Hello", max_new_tokens=1)
        return time.monotonic() - started, server.memory(), server.memory(with_files=False)


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    for module in (tokenwire, package):  # as pip does, unless the install is editable
        compileall.compile_dir(Path(str(module.__file__)).parent, quiet=1)
    folder, results = folder_of(options.model), Results("a second start")
    for bits in options.bits:
        kind, row, weights = quantize_flag(bits, options), f"{bits}-bit", weight_bytes(folder, bits)
        _first_reply(folder, kind)
        for _ in range(options.rounds + _EXTRA_ROUNDS):
            floor, (seconds, resident, own) = _import_seconds(), _first_reply(folder, kind)
            results.add(row, "first reply, s", seconds)
            results.add(row, "over the import", seconds / floor)
            results.add(row, "MB beyond the weights", (resident - weights) / 1e6)
            results.add(row, "without pages of files", (own - weights) / 1e6)
    yield results
