"""The native runner and its peers on one model, with weights of one width."""

import argparse
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness.results import Results
from benchmarks.harness.systems import System, llama_cpp, openvino, tokenwire_server

OURS = "tokenwire"
# Which 16-bit type llama.cpp is faster with depends on the CPU, so both are timed.
GGUF_TYPES = {16: ("bf16", "f16"), 8: ("q8_0",), 4: ("q4_0",)}


def quantize_flag(bits: int, options: argparse.Namespace) -> str:
    """The value of --quantize for this width."""
    return {16: "auto", 8: "int8", 4: str(options.four_bit)}[bits]


def row_name(bits: int, system: str) -> str:
    return f"{bits}-bit {system}"


def peer_rows(results: Results, bits: int) -> list[str]:
    return [r for r in results.rounds if r.startswith(row_name(bits, "")) and r != row_name(bits, OURS)]


def lead(results: Results, bits: int, column: str) -> float:
    """Our rate over the faster peer's."""
    best = max(results.median(row, column) for row in peer_rows(results, bits))
    return results.median(row_name(bits, OURS), column) / best


@contextmanager
def contestants(
    model: str,
    options: argparse.Namespace,
    bits: int,
    slots: int,
    slot_tokens: int,
    skip: Collection[str] = (),
    time_each_token: bool = False,
) -> Iterator[dict[str, System]]:
    peers: Path = options.peers
    converted = peers / Path(model).name
    flags = ("--runner", "native", "--quantize", quantize_flag(bits, options), "--speculation", "off")
    systems = {OURS: tokenwire_server(model, *flags)}
    for kind in GGUF_TYPES[bits]:
        systems[f"llama.cpp {kind.upper()}"] = llama_cpp(
            peers, converted / f"{kind}.gguf", slots, slot_tokens
        )
    systems["OpenVINO GenAI"] = openvino(peers, converted / f"openvino-{bits}", time_each_token)
    rows = {row_name(bits, name): system for name, system in systems.items()}
    with ExitStack() as stack:
        yield {row: stack.enter_context(system) for row, system in rows.items() if row not in skip}
