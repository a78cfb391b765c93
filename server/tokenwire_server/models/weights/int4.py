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
# The search takes this many weights at once for each thread, so that its temporaries stay in the cache.
_SLICE_WEIGHTS, _GPU_SLICE_WEIGHTS = 2**17, 2**23
# The roundings that are tried: how many codes a block's range is spread over, and the code of its middle.
_ROUNDINGS = ((14.4, 7.5), (15.2, 7.25), (15.2, 7.75), (16, 7.5))
_LEAST_IMPORTANCE = 1e-5  # of a block's largest, so that float32 can still tell two fits apart
_LEAST_VARIANCE = 1e-6  # codes that vary less are all alike, and no line can be fitted through them
_TINY = 1e-30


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


def quantize(weight: Tensor, importance: Tensor | None = None) -> Int4:
    """[outputs, inputs] weights as int4, with the least squared error that a search finds.

    `importance` weighs each input's errors. Every operation is elementwise, so no bit depends on the threads.
    """
    (outputs, inputs), device = weight.shape, weight.device
    block = block_size(inputs)
    at_once = _SLICE_WEIGHTS * torch.get_num_threads() if weight.is_cpu else _GPU_SLICE_WEIGHTS
    slices = weight.split(max(1, at_once // inputs))
    shares = (torch.ones(inputs) if importance is None else importance).to(device).float().view(-1, block).T
    shares = (shares / shares.amax(0).clamp(min=_TINY)).clamp(min=_LEAST_IMPORTANCE)
    shares = (shares / _sum(shares.clone())).repeat(1, len(slices[0]))
    # All slices share these buffers: new ones would cost more in page faults than the search does.
    buffers = torch.empty(5, *shares.shape, dtype=torch.float32, device=device)
    parts = zip(*(_search(rows.reshape(-1, block).T, shares, buffers) for rows in slices), strict=True)
    return Int4(*(torch.cat(part).view(outputs, -1) for part in parts))


def _sum(terms: Tensor) -> Tensor:
    """Each column's sum, which overwrites `terms`. torch's own order depends on the CPU and the threads."""
    while len(terms) > 2:
        terms = Tensor.add_(*terms.chunk(2))
    return torch.add(*terms.chunk(2))


def _search(weights: Tensor, shares: Tensor, buffers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round each block in several ways, fit a line through each one's codes, and keep the closest fit.

    A block is a column. The fits are weighted least squares, with `shares` that sum to 1 in each block.
    """
    shares = shares[:, : weights.shape[1]]
    blocks, unit, deviations, codes, terms = buffers[:, :, : weights.shape[1]]

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return _sum(torch.mul(left, right, out=terms))

    blocks.copy_(weights)
    low, high = blocks.amin(0).clamp(max=0), blocks.amax(0).clamp(min=0)
    extent = (high - low).clamp(min=_TINY)
    mean, low = dot(shares, torch.div(blocks, extent, out=unit)), low / extent
    torch.sub(unit, mean, out=deviations).mul_(shares)
    around_middle, moments = unit.sub_(low + 0.5), []
    for spread, middle in _ROUNDINGS:
        torch.mul(around_middle, spread, out=codes).add_(middle).round_().clamp_(0, _LARGEST_CODE)
        codes -= (mean_code := dot(shares, codes))
        moments.append((mean_code, dot(deviations, codes), dot(shares, codes.square_())))
    mean_code, covariance, variance = map(torch.cat, zip(*moments, strict=True))
    zero = (mean_code - mean * variance / covariance).where(variance > _LEAST_VARIANCE, -low * _LARGEST_CODE)
    zero = (zero.clamp(0, _LARGEST_CODE) * ZERO_STEPS).round() / ZERO_STEPS
    # The scale is fitted to the rounded zero, which keeps the weight of an outlying input almost exact.
    offset = mean_code - zero
    scale = (covariance + mean * offset) / (variance + offset * offset).clamp(min=_TINY)
    error = (scale * offset - mean).square() + scale * (scale * variance - 2 * covariance)  # less a constant
    best = error.min(0, keepdim=True).indices
    scale, zero = (scale.gather(0, best)[0] * extent).clamp(min=_TINY).bfloat16(), zero.gather(0, best)[0]
    codes = blocks.div_(scale.float()).add_(zero).round_().clamp_(0, _LARGEST_CODE).to(torch.uint8)
    return (codes[0::2] | codes[1::2] << 4).T, scale, zero.bfloat16()
