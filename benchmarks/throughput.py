"""Output tokens a second, prefill included, for bursts of distinct random prompts, beside the peers."""

import argparse
import json
import random
import statistics
import sys
import time
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from benchmarks.systems import Burst, llama_cpp, openvino, tokenwire_server

_OURS = "native runner"
# Ordinary tokens in any real vocabulary.
_TOKEN_IDS = range(1000, 30000)

# system -> streams -> one rate for each round
Rates = dict[str, dict[int, list[float]]]


def _systems(model: str, peers: Path) -> dict[str, AbstractContextManager[Burst]]:
    converted = peers / Path(model).name
    return {
        _OURS: tokenwire_server(model, "--runner", "native"),
        "llama.cpp BF16": llama_cpp(peers, converted / "bf16.gguf"),
        "llama.cpp F16": llama_cpp(peers, converted / "f16.gguf"),
        "OpenVINO GenAI": openvino(peers, converted / "openvino-16"),
        "torch runner, float32": tokenwire_server(model, "--runner", "torch", "--dtype", "float32"),
        "generate, 16-bit": tokenwire_server(model, "--backend", "generate"),
        # Without bfloat16 instructions torch is faster in float32, and the baseline should be at its best.
        "generate, float32": tokenwire_server(model, "--backend", "generate", "--dtype", "float32"),
    }


def _measure(bursts: dict[str, Burst], options: argparse.Namespace) -> Rates:
    draw = random.Random(0)

    def new_prompts(count: int) -> list[list[int]]:
        return [draw.choices(_TOKEN_IDS, k=options.prompt_tokens) for _ in range(count)]

    for burst in bursts.values():
        burst(new_prompts(4), 4)  # warm-up
    rates: Rates = {name: {streams: [] for streams in options.streams} for name in bursts}
    # Systems take turns, so that a noisy minute falls on all of them. No prompt is seen twice.
    for streams in options.streams:
        for turn in range(options.rounds):
            prompts = new_prompts(streams)
            for name, burst in bursts.items():
                if name.startswith("generate") and turn and streams > 1:
                    continue  # a burst takes it minutes, which already evens out the noise
                started = time.perf_counter()
                counts = burst(prompts, options.new_tokens)
                rate = sum(counts) / (time.perf_counter() - started)
                if counts != [options.new_tokens] * streams:
                    raise SystemExit(f"{name} gave {counts} tokens, not {options.new_tokens} each")
                rates[name][streams].append(rate)
                print(f"{streams:3} streams  {name:24} {rate:7.1f} tokens/s", file=sys.stderr)
    return rates


def table(rates: Rates) -> str:
    """Markdown: each system's median with its range, then the native runner's ratio to it."""
    streams = list(next(iter(rates.values())))
    medians = {name: [statistics.median(cell) for cell in cells.values()] for name, cells in rates.items()}
    rows = [
        ["tokens/s at streams", *map(str, streams), "native runner's ratio"],
        ["---"] * (len(streams) + 2),
    ]
    for name, cells in rates.items():
        figures = [
            f"{statistics.median(cell):.1f}" + (f" ({min(cell):.1f}-{max(cell):.1f})" if cell[1:] else "")
            for cell in cells.values()
        ]
        ratios = [f"{ours / theirs:.2f}x" for ours, theirs in zip(medians[_OURS], medians[name], strict=True)]
        rows.append([name, *figures, "" if name == _OURS else ", ".join(ratios)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that prepare_peers filled")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help="leave out systems so named")
    parser.add_argument("--json", type=Path, help="also write every round's rate to this file")
    options = parser.parse_args()
    with ExitStack() as stack:
        bursts = {
            name: stack.enter_context(system)
            for name, system in _systems(options.model, options.peers).items()
            if name == _OURS or not any(word in name for word in options.skip)
        }
        rates = _measure(bursts, options)
    print(table(rates))
    if options.json:
        options.json.write_text(json.dumps(rates, indent=1))


if __name__ == "__main__":
    main()
