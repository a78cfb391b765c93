"""The benchmark's flags. The modules that run in a process of their own read the same ones."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks.gpu.shapes import SHAPES, SavedModel, Shape

OURS_NF4, PEER_NF4, OURS_BFLOAT16, PEER_BFLOAT16, OURS_DRAFTING = SERVERS = (
    "tokenwire-nf4",
    "vllm-nf4",
    "tokenwire-bfloat16",
    "vllm-bfloat16",
    "tokenwire-drafting",  # in bfloat16; the only one that speculates
)
OURS_FP8, PEER_FP8 = FP8_SERVERS = ("tokenwire-fp8", "vllm-fp8")  # the time limit has no room for them too
_BUILD = Path(__file__).parents[2] / ".build"


def read_options(
    arguments: Sequence[str] | None = None, parts: Collection[str] | None = None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description="See docs/contributing.md.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=["serving", "sweep"])
    parser.add_argument("--servers", nargs="+", choices=SERVERS + FP8_SERVERS, default=SERVERS)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--out", type=Path, default=_BUILD / "gpu-results", help="for the figures and logs")
    parser.add_argument("--models", type=Path, default=_BUILD / "gpu-models", help="keeps the random weights")
    parser.add_argument("--streams", type=int, nargs="+", default=[8, 64, 1, 256], help="in this order")
    parser.add_argument("--seconds", type=float, default=3, help="how long each load is measured")
    parser.add_argument("--limit", type=float, default=520, help="seconds for the whole command")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="two narrow layers, to try this command")
    return parser.parse_args(arguments)


def shape_of(options: argparse.Namespace) -> Shape:
    return SHAPES[options.shape].tiny() if options.tiny else SHAPES[options.shape]


def saved_model(options: argparse.Namespace) -> SavedModel:
    return SavedModel(options.models / (f"{options.shape}-tiny" if options.tiny else options.shape))
