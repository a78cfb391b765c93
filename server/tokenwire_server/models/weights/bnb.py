"""bitsandbytes' formats, nf4, fp4 and int8, as codes and scales row by row."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.config.process import without_hub_kernels

_SLICE_ROWS = 1024  # spares a float32 copy of a whole matrix


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes quietly and offline. Call it before anything else imports it, peft included."""
    # An 8-bit layer would warn of a cast on every call.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    # On a CPU with AVX-512, the import would download a kernel from the hub and run it.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with without_hub_kernels():
        import bitsandbytes
    return bitsandbytes


@dataclass(frozen=True)
class Quantized:
    """weight[output, input] = value of its code x scales[output, input // block]"""

    codes: Tensor  # int8 [outputs, inputs]; or uint8 [outputs, inputs / 2], high nibble first
    scales: Tensor
    values: Tensor | None = None  # what the 16 nibbles stand for; an int8 code stands for itself
    kind: str = "int8"

    def __getitem__(self, rows: slice | list[int]) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def dense(self) -> Tensor:
        """The weights in float32."""
        values = self.codes
        if self.values is not None:
            values = self.values[torch.stack((values >> 4, values & 15), dim=-1).int()]
        blocks = values.view(*self.scales.shape, -1) * self.scales[..., None]
        return blocks.flatten(1)


def from_int8(codes: Tensor, peaks: Tensor) -> Quantized:
    """`peaks` are bitsandbytes' SCB: the largest magnitude in each row."""
    return Quantized(codes, peaks.float().view(len(codes), 1) / 127)


def from_four_bit(packed: Tensor, state: Any) -> Quantized:
    """From bitsandbytes' codes and QuantState."""
    outputs, inputs = state.shape
    # bitsandbytes' blocks run on across rows. Smaller ones with repeated scales do not.
    block = math.gcd(inputs, state.blocksize)
    scales = block_scales(state)
    if block != state.blocksize:
        scales = scales.repeat_interleave(state.blocksize // block)[: outputs * inputs // block]
    codes = packed.view(torch.uint8).view(outputs, inputs // 2)
    return Quantized(codes, scales.view(outputs, inputs // block), state.code.float(), state.quant_type)


def block_scales(state: Any) -> Tensor:
    scales: Tensor = state.absmax
    if state.nested:
        scales = bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
    return scales.float()


def to_nf4(weight: Tensor, double_quant: bool = False) -> Quantized:
    quantize = bitsandbytes().functional.quantize_4bit
    return from_four_bit(*quantize(weight.contiguous(), quant_type="nf4", compress_statistics=double_quant))


def to_int8(weight: Tensor) -> Quantized:
    """With one scale for each output. It rounds as bitsandbytes does, which is to float16 first."""
    codes = torch.empty_like(weight, dtype=torch.int8, memory_format=torch.contiguous_format)
    peaks = weight.new_empty(len(weight), 1, dtype=torch.float32)
    for start in range(0, len(weight), _SLICE_ROWS):
        rows = slice(start, start + _SLICE_ROWS)
        values = weight[rows].half().float()
        peaks[rows] = values.abs().amax(dim=1, keepdim=True)
        codes[rows] = (values * (peaks[rows].clamp(min=1e-30).reciprocal() * 127)).round()
    return from_int8(codes, peaks)
