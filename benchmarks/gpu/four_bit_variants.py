"""What `four_bit_sweep` compares, and how it times or counts each."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.gpu.compiled import compile_launches
from tokenwire_server.models import gpu
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.models.weights.bnb import Quantized, bitsandbytes, from_four_bit
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.kernels.linear.product import PROGRAMS, Product, Tiling
from tokenwire_server.runners.torch.kernels.tolerance import check_close

# A layer's four products: the widths of the linear layers that each joins, and its inputs.
SHAPES = {
    "qkv": ((4096, 1024, 1024), 4096),
    "o": ((4096,), 4096),
    "gate, up": ((14336, 14336), 4096),
    "down": ((4096,), 14336),
}
TINY_SHAPES = {"qkv": ((32, 16, 16), 64)}
LAYERS, ADAPTERS, RANK = 32, 8, 16
_COLD_BYTES = 200 * 2**20  # of 4-bit copies of a matrix that are read in turn: four times an H100's L2 cache
_BITS = {"nf4": 4.25, "bitsandbytes": 4.25, "int4": 5}  # of a weight, with its share of scales and zeros
_REPLAYS, _TRIES = 5, 3

Work = Callable[[], Any]


@dataclass(frozen=True)
class Variant:
    rows: int
    kind: str  # nf4, int4 or dense on our kernel; or else cuBLAS, bitsandbytes or LoRA
    tiling: Tiling | None = None  # or else the server's
    programs: int = PROGRAMS

    def __str__(self) -> str:
        settings = [
            f"{name} {value}" for name, value in (self.tiling._asdict() if self.tiling else {}).items()
        ]
        return ", ".join([self.kind, *settings, *[f"programs {self.programs}"] * (self.programs != PROGRAMS)])


SERVED = [
    *(
        Variant(rows, kind)
        for rows in (8, 64, 1, 32, 256, 1024)
        for kind in ("nf4", "cuBLAS", "bitsandbytes")
    ),
    *(Variant(rows, kind) for rows in (8, 64) for kind in ("LoRA", "int4", "dense")),
]
OTHERS = [
    Variant(8, "nf4", programs=512),
    Variant(64, "nf4", programs=512),
    Variant(64, "nf4", Tiling(64, 128, 4, 4)),
    Variant(8, "nf4", Tiling(16, 128, 4, 6), programs=512),
    Variant(8, "nf4", Tiling(16, 64, 4, 4, inputs=256)),
    Variant(64, "nf4", Tiling(64, 64, 4, 4)),
    Variant(32, "nf4", Tiling(32, 64, 4, 6)),
    Variant(32, "nf4", Tiling(32, 128, 8, 4)),
    Variant(256, "nf4", Tiling(64, 128, 8, 4, spread=False)),
    Variant(1024, "nf4", Tiling(64, 128, 8, 4, spread=False)),
]


class Matrix:
    """One of a layer's products, with random weights, in enough copies that none is read from L2."""

    def __init__(self, widths: Sequence[int], inputs: int, copies: int, like: Tensor) -> None:
        self.widths, self._copies = list(widths), range(copies)
        self._random = partial(torch.randn, dtype=like.dtype, device=like.device)
        self._functions = bitsandbytes().functional
        weight = self._random(sum(widths), inputs) / inputs**0.5
        self._codes, self._state = self._functions.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=True
        )

    @cached_property
    def _dense(self) -> list[Tensor]:
        return [self._functions.dequantize_4bit(self._codes, self._state) for _ in self._copies]

    def _weights(self, kind: str) -> Iterator[Tensor | Quantized | Int4]:
        for copy in self._copies:
            if kind == "dense":
                yield self._dense[copy]
                continue
            nf4 = from_four_bit(self._codes.clone(), self._state)
            blocks = nf4.scales.repeat_interleave(2, 1)  # any codes will do for timing int4
            yield Int4(nf4.codes, blocks, blocks.clone()) if kind == "int4" else nf4

    def calls(self, variant: Variant) -> tuple[list[Work], int]:
        """A call for each copy, and the bytes of weights that one must read."""
        x = self._random(variant.rows, self._state.shape[1])
        if variant.kind == "LoRA":
            return self._adapter_calls(x)
        size = int(self._state.shape.numel() * _BITS.get(variant.kind, 8 * x.itemsize) / 8)
        if variant.kind == "cuBLAS":
            return [partial(linear, x, weight) for weight in self._dense], size
        if variant.kind == "bitsandbytes":
            multiply = partial(bitsandbytes().matmul_4bit, x, quant_state=self._state)
            return [partial(multiply, self._codes.clone()) for _ in self._copies], size
        products = [
            Product(weight, None, x.dtype, variant.programs) for weight in self._weights(variant.kind)
        ]
        return [partial(p.run, variant.tiling or p.tiling_for(len(x)), x) for p in products], size

    def check(self, variant: Variant, call: Any) -> None:
        """Run a variant once, which compiles it. A wrong one must not win."""
        result = call()
        if variant.kind in ("nf4", "dense"):
            check_close(variant.kind, result, linear(call.args[-1].float(), self._dense[0].float()))

    def _adapter_calls(self, x: Tensor) -> tuple[list[Work], int]:
        zeros, each = partial(torch.zeros, device=x.device), len(x) // ADAPTERS
        y, numbers = x.new_zeros(len(x), sum(self.widths)), range(len(self.widths))
        adapters = [
            [
                LowRank(zeros(RANK, x.shape[1]), zeros(width, RANK))
                for _ in self._copies
                for width in self.widths
            ]
            for _ in range(ADAPTERS)
        ]
        tables = [gpu.upload(lora.directory(updates), x.device) for updates in adapters]
        tiles = zeros(len(x), 3, dtype=torch.long)  # with a graph's padding
        tiles[:ADAPTERS] = torch.tensor(
            [(n * each, (n + 1) * each, t.data_ptr()) for n, t in enumerate(tables)]
        )

        def call(copy: int, _kept_alive: Any) -> None:
            outputs = dict(enumerate(y.split(self.widths, dim=1), copy * len(numbers)))
            lora.apply(x, outputs, tiles, RANK, None)

        size = ADAPTERS * sum(adapters[0][number].size_bytes for number in numbers)
        return [partial(call, copy, (adapters, tables)) for copy in self._copies], size


def _seconds(calls: Sequence[Work], device: torch.device) -> float:
    """Of one call, as a CUDA graph runs it. Launched from Python, a small kernel would time Python."""

    def work() -> None:
        for call in calls:
            call()

    replay, replays = (gpu.GraphRecorder(device).record(work), _REPLAYS) if gpu.is_gpu(device) else (work, 1)

    def once() -> float:
        gpu.check_usable([device])  # it waits for the device
        start = time.perf_counter()
        for _ in range(replays):
            replay()
        gpu.check_usable([device])
        return (time.perf_counter() - start) / replays / len(calls)

    return min(once() for _ in range(_TRIES))


def _matrices(shapes: dict[str, Any], cold_bytes: int, like: Tensor) -> Iterator[Matrix]:
    for widths, inputs in shapes.values():
        yield Matrix(widths, inputs, max(1, triton.cdiv(2 * cold_bytes, sum(widths) * inputs)), like)


def print_times(device: torch.device, tiny: bool, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    shapes, cold_bytes = (TINY_SHAPES, 2**12) if tiny else (SHAPES, _COLD_BYTES)
    # The interpreter runs no PTX, so a CPU takes float32.
    source = torch.zeros(
        cold_bytes, dtype=torch.bfloat16 if gpu.is_gpu(device) else torch.float32, device=device
    )
    bandwidth = 2 * source.nbytes / _seconds([partial(source.clone().copy_, source)] * 4, device)
    matrices = list(_matrices(shapes, cold_bytes, source))
    names = " | ".join(f"{name}, µs" for name in shapes)
    print(f"Triton {triton.__version__} on {device}, where a copy moves {bandwidth / 1e12:.2f} TB/s.\n")
    print(f"| rows | variant | {names} | {LAYERS} layers, ms | of a copy |")
    print("|---" * (len(shapes) + 4) + "|")
    failures = 0
    for variant in [v for v in (*SERVED, *OTHERS) if not tiny or v.rows == ADAPTERS]:
        if variant in OTHERS and time.monotonic() > deadline:
            print(f"| {variant.rows} | {variant} | out of time |")
            continue
        try:
            calls, sizes = zip(*(matrix.calls(variant) for matrix in matrices), strict=True)
            with ThreadPoolExecutor() as pool:  # most of the sweep's time is compiling
                list(pool.map(lambda m, c, v=variant: m.check(v, c[0]), matrices, calls))
            times = [_seconds(each, device) for each in calls]
        except Exception as error:
            failures += 1
            print(f"| {variant.rows} | {variant} | failed: {error!r:.200} |", flush=True)
            continue
        cells = " | ".join(f"{1e6 * each:.1f}" for each in times)
        step, share = 1e3 * LAYERS * sum(times), sum(sizes) / sum(times) / bandwidth
        print(f"| {variant.rows} | {variant} | {cells} | {step:.2f} | {share:.0%} |", flush=True)
    if failures:
        raise SystemExit(f"{failures} variants failed")


def print_counts(capability: int) -> None:
    widths, inputs = SHAPES["o"]
    matrix = Matrix(widths, inputs, 1, torch.empty(0, dtype=torch.bfloat16))
    print(f"Triton {triton.__version__} for sm_{capability}, {sum(widths)} x {inputs} in bfloat16.\n")
    columns = [
        "instructions a weight",
        "registers",
        "spilled bytes",
        "shared KiB",
        "weights through shared memory",
    ]
    print(f"| rows | variant | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 2) + "|")
    for variant in sorted((*SERVED, *OTHERS), key=lambda variant: variant.rows):
        if variant.kind in ("nf4", "int4"):
            with mock.patch.object(gpu, "is_hopper", return_value=capability // 10 == 9):
                (code,) = compile_launches(matrix.calls(variant)[0][0], capability)
            sizes = f"{code.registers} | {code.spilled_bytes} | {code.shared_bytes // 2**10}"
            staged = "yes" if code.main_loop.keys() & {"STS", "STSM"} else "no"
            print(
                f"| {variant.rows} | {variant} | {code.instructions_a_weight:.2f} | {sizes} | {staged} |",
                flush=True,
            )
