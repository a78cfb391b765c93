"""MXFP4, the 4.25-bit format of gpt-oss's experts, and a tensor that keeps its values in it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf.quantized.packed_tensor import PackedTensor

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
        """The weights in bfloat16, which holds them exactly."""
        values = _PAIRS.to(self.codes.device).index_select(0, self.codes.flatten().int()).view(torch.bfloat16)
        scales = (self.scales.short() << 7).view(torch.bfloat16)  # its exponent has the same bias
        return values.view(*scales.shape, BLOCK).mul_(scales[..., None]).flatten(-2)


class Mxfp4Stack(PackedTensor):
    """A tensor of [experts, inputs, outputs] that is stored as MXFP4. Indexing it dequantizes one expert."""

    packed: Mxfp4  # [experts, outputs, inputs], as it is saved

    @staticmethod
    def shape_of(packed: Mxfp4) -> tuple[int, ...]:
        experts, outputs, blocks = packed.scales.shape
        return experts, blocks * BLOCK, outputs

    def dense(self) -> Tensor:
        stack = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for expert, weight in enumerate(stack):
            weight.copy_(self.packed[expert].dense().T)
        return stack

    def dense_at(self, index: int) -> Tensor:
        return self.packed[index].dense().to(self.dtype).T


def read_stack(saved: dict[str, Tensor], model: Any, path: str) -> Tensor:
    """The parameter at `path`, from its saved `_blocks` and `_scales`."""
    blocks, scales = (saved[f"{path.rpartition('.')[2]}_{part}"] for part in ("blocks", "scales"))
    if {blocks.dtype, scales.dtype} != {torch.uint8} or blocks.shape != (*scales.shape, BLOCK // 2):
        raise ValueError("its blocks and scales are not in the MXFP4 layout")
    return Mxfp4Stack(Mxfp4(blocks.flatten(-2), scales), model.get_parameter(path).dtype).as_parameter()
