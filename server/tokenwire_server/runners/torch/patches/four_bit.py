"""Runs nf4, fp4 and int4 layers on the 4-bit kernel, at each size of step where that is the fastest."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models.int4 import Int4Weight
from tokenwire_server.models.quantization import dense_weight, is_quantized, quantized_parts
from tokenwire_server.runners.torch.kernels import four_bit
from tokenwire_server.runners.torch.kernels.four_bit import TILINGS, FourBit, Tiling
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors
from tokenwire_server.runners.torch.patches import timing
from tokenwire_server.runners.torch.patches.patch import override

log = logging.getLogger(__name__)

BUCKETS = [2**power for power in range(11)]  # of rows; a larger step counts as the last
_TIMED_LAYERS = 8  # of one shape, in turn, since one alone would be read from the L2 cache


@dataclass
class FourBitLinear:
    """The forward pass of a 4-bit layer, or of several that are joined."""

    weight: FourBit
    bias: Tensor | None
    modules: Sequence[Any]
    stock: Callable[[Tensor], Tensor] | None  # bitsandbytes; int4 has no other kernel
    tilings: Sequence[Tiling | None] = ()  # for each bucket; None stands for `stock`

    def __call__(self, x: Tensor) -> Tensor:
        bucket = (x.numel() // x.shape[-1] - 1).bit_length()
        return self.run(self.tilings[min(bucket, len(BUCKETS) - 1)], x)

    def run(self, tiling: Tiling | None, x: Tensor) -> Tensor:
        if tiling:
            return four_bit.linear(self.weight, self.bias, tiling, x)
        assert self.stock
        return self.stock(x)

    def kind(self) -> Hashable:
        """Layers of one kind run the same compiled kernels."""
        weight, scales = self.weight, self.weight.scales
        absent = tuple(part is None for part in (weight.zeros, weight.order, self.bias))
        return weight.shape, scales.shape, scales.dtype, scales.device, absent


def is_four_bit(module: Any) -> bool:
    if is_quantized(module):
        return hasattr(module.weight, "quant_state")
    return isinstance(getattr(module, "weight", None), Int4Weight)


def install(modules: Sequence[Any], dtype: torch.dtype, undo: ExitStack) -> None:
    layers = [layer_of(module) for module in modules]
    choose_tilings(layers, dtype)
    for module, layer in zip(modules, layers, strict=True):
        override(undo, module, "forward", layer)


def layer_of(module: Any) -> FourBitLinear:
    if is_quantized(module):
        parts = quantized_parts(module)
        # `data` is no view, which would keep its base's memory once layers are joined.
        weight = FourBit(module.weight, parts.scales.contiguous().data, values=parts.values)
        return FourBitLinear(weight, module.bias, [module], module.forward)
    packed = module.weight.packed
    codes, scales, zeros = (part.contiguous() for part in (packed.codes, packed.scales, packed.zeros))
    return FourBitLinear(FourBit(codes, scales, zeros=zeros, order=packed.order), module.bias, [module], None)


def choose_tilings(layers: Iterable[FourBitLinear], dtype: torch.dtype) -> None:
    """Time each kind of layer at each bucket, and test what wins against the dequantized weights."""
    kinds: dict[Hashable, list[FourBitLinear]] = {}
    for layer in layers:
        kinds.setdefault(layer.kind(), []).append(layer)
    stopwatch_on = cache(timing.Stopwatch)
    for alike in kinds.values():
        first, device = alike[0], alike[0].weight.scales.device
        x = random_tensors(device, dtype)(BUCKETS[-1], first.weight.shape[1])
        tilings = [_fastest(stopwatch_on(device), alike[:_TIMED_LAYERS], x[:rows]) for rows in BUCKETS]
        _self_test(first, set(filter(None, tilings)), x)
        won = [rows for rows, tiling in zip(BUCKETS, tilings, strict=True) if tiling]
        log.info("4-bit layers of %d x %d use the Triton kernel at these rows: %s", *first.weight.shape, won)
        for layer in alike:
            layer.tilings = tilings


def _fastest(stopwatch: timing.Stopwatch, layers: Sequence[FourBitLinear], x: Tensor) -> Tiling | None:
    def work(tiling: Tiling | None) -> None:
        for layer in layers:
            layer.run(tiling, x)

    filled = [tiling for tiling in TILINGS if tiling.rows <= max(len(x), TILINGS[0].rows)]
    candidates: list[Tiling | None] = [*filled[-2:], *([None] if layers[0].stock else [])]
    return min(candidates, key=lambda tiling: stopwatch.seconds(partial(work, tiling)))


def _self_test(layer: FourBitLinear, tilings: Iterable[Tiling], x: Tensor) -> None:
    rows = x[: TILINGS[-1].rows + 1]
    expected = torch.cat([rows.float().cpu() @ dense_weight(module).T for module in layer.modules], dim=1)
    if layer.bias is not None:
        expected += layer.bias.cpu()
    for tiling in tilings:
        count = tiling.rows + 1  # a full tile, and one that is nearly empty
        check_close("4-bit", layer.run(tiling, rows[:count]).cpu(), expected[:count])
