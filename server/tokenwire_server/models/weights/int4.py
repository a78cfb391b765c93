"""int4: uniform 4-bit codes, with a scale and a zero for each block of a row.

Unlike nf4's, such codes can be multiplied as they are, by the CPU's 8-bit instructions.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire_server.api.errors import LoadError

KIND = "int4"
ZERO_STEPS = 16  # a zero is a whole number of sixteenths
SMALLEST_BLOCK = 8  # the kernels read this many codes with one scale
_BLOCK = 32  # with 64, perplexity is a tenth higher
_LARGEST_CODE = 15
_SLICE_WEIGHTS = 2**17  # the search's temporaries then stay in the CPU's cache
# How many codes a block's range is first spread over. Beyond 15, its ends are clipped.
_SPREADS = (14.6, 15.1, 15.6)


@dataclass(frozen=True)
class Int4:
    """weight[row, order[k]] = (code[row, k] - zeros[row, k // block]) x scales[row, k // block]"""

    codes: Tensor  # uint8 [outputs, inputs / 2], low nibble first
    scales: Tensor  # [outputs, blocks]; a block is a power of two, or the whole row
    zeros: Tensor  # the same shape, from 0 to 15
    order: Tensor | None = None  # for GPTQ's act-order, whose blocks are not of neighbouring inputs

    def __getitem__(self, rows: slice | list[int]) -> "Int4":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def dense(self) -> Tensor:
        """The weights in float32."""
        blocks = unpack_nibbles(self.codes).view(*self.scales.shape, -1).float()
        weight = blocks.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)
        return weight if self.order is None else weight[:, self.order.argsort()]


def unpack_nibbles(words: Tensor) -> Tensor:
    """The nibbles of integers of any width, lowest first, as uint8 along the last dimension."""
    pairs = words.contiguous().view(torch.uint8).short()
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 codes, two to a byte."""
    pairs = codes.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def block_size(inputs: int) -> int:
    """The weights that share a scale, when we quantize rows of this width."""
    if (block := math.gcd(inputs, _BLOCK)) < SMALLEST_BLOCK:
        raise LoadError(f"int4 needs widths that are multiples of {SMALLEST_BLOCK}, and one is {inputs}")
    return block


def quantize(weight: Tensor) -> Int4:
    """[outputs, inputs] weights as int4, with the scales and zeros that a search finds to err least."""
    outputs, inputs = weight.shape
    block = block_size(inputs)
    slices = weight.split(max(1, _SLICE_WEIGHTS // inputs))
    parts = zip(*(_search(rows.float().reshape(-1, block)) for rows in slices), strict=True)
    return Int4(*(torch.cat(part).view(outputs, -1) for part in parts))


def _sum(terms: Tensor) -> Tensor:
    """Each row's sum, in the order of csrc/linear/quantize.h. torch's own order depends on the CPU."""
    while terms.shape[1] > 1:
        terms = torch.add(*terms.chunk(2, dim=1))
    return terms


def _search(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round each block in several ways, fit a line through each one's codes, and keep the closest fit."""
    low, high = blocks.amin(1, keepdim=True).clamp(max=0), blocks.amax(1, keepdim=True).clamp(min=0)
    middle, extent = (low + high) / 2, (high - low).clamp(min=1e-30)
    mean = _sum(blocks) / blocks.shape[1]
    centred, unit = blocks - mean, (blocks - middle) / extent
    scale, zero, best = extent / _LARGEST_CODE, -low / extent * _LARGEST_CODE, torch.zeros_like(mean)
    for spread in _SPREADS:
        codes = (unit * spread).add_(_LARGEST_CODE / 2).round_().clamp_(0, _LARGEST_CODE)
        mean_code = codes.mean(1, keepdim=True)
        codes -= mean_code
        covariance = _sum(codes * centred)
        slope = covariance / _sum(codes.square_())
        intercept = mean_code - mean / slope
        explained = slope * covariance  # the squared error is a constant minus this
        better = (explained > best) & (intercept >= 0) & (intercept <= _LARGEST_CODE)
        scale, zero, best = (
            slope.where(better, scale),
            intercept.where(better, zero),
            explained.where(better, best),
        )
    scale, zero = scale.bfloat16(), ((zero * ZERO_STEPS).round() / ZERO_STEPS).bfloat16()
    codes = (blocks / scale).add_(zero).round_().clamp_(0, _LARGEST_CODE)
    return pack_nibbles(codes.to(torch.uint8)), scale, zero
