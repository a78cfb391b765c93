"""MXFP4, the 4.25-bit format of gpt-oss's experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

KIND = "mxfp4"  # its `quant_method`
STACKS = ("gate_up_proj", "down_proj")
BLOCK = 32  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 1 / BLOCK

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)  # E2M1
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
# The two values of each byte as one word, so that a single look-up reads both.
_PAIRS = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1).view(torch.int32).flatten()


@dataclass(frozen=True)
class Mxfp4:
    """weight[..., input] = value of its code x 2 ^ (scales[..., input // BLOCK] - 127)"""

    codes: Tensor  # uint8 [..., inputs / 2], low nibble first
    scales: Tensor  # uint8 [..., inputs / BLOCK]

    def __getitem__(self, index: int | slice | list[int]) -> "Mxfp4":
        return Mxfp4(self.codes[index], self.scales[index])

    def dense(self) -> Tensor:
        """The weights in bfloat16, which holds them exactly. A stack is [experts, inputs, outputs]."""
        if self.codes.ndim == 3:  # one expert at a time, which bounds the temporaries
            return torch.stack([self[expert].dense() for expert in range(len(self.codes))]).mT
        values = _PAIRS.to(self.codes.device).index_select(0, self.codes.flatten().int()).view(torch.bfloat16)
        scales = (self.scales.short() << 7).view(torch.bfloat16)  # bfloat16's exponent has the same bias
        return values.view(*scales.shape, BLOCK).mul_(scales[..., None]).flatten(-2)


def read_stack(blocks: Tensor, scales: Tensor, shape: Sequence[int]) -> Mxfp4:
    """A stack of that shape, [experts, inputs, outputs], from its saved `_blocks` and `_scales`."""
    experts, inputs, outputs = shape
    expected = (experts, outputs, inputs / BLOCK, BLOCK // 2)
    if {blocks.dtype, scales.dtype} != {torch.uint8} or (blocks.shape, scales.shape) != (
        expected,
        expected[:3],
    ):
        raise ValueError("its blocks and scales are not in the MXFP4 layout")
    return Mxfp4(blocks.flatten(-2), scales)
