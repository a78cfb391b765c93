"""FP8: E4M3 codes, with a float32 scale for each block of a row.

Checkpoints have a scale for each tile, each row or the whole matrix. Here each row has its own copy, so that
layers can be joined and cut at any row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models.weights.gptq_awq import only_group

KIND = "fp8"
LARGEST = 448.0
LEAST_PEAK = 1e-30  # so that a row of zeros has a scale
# What stands in a checkpoint for a layer's weight, in transformers' format and in compressed-tensors'.
# The saved scales of the inputs go unused, since a card finds one for each token.
SCALE_NAMES = ("weight_scale_inv", "weight_scale")
TENSORS = ("weight", *SCALE_NAMES, "activation_scale", "input_scale")
_SMALLEST_BLOCK = 32  # the depth of an FP8 tensor core's product
_SLICE_ROWS = 1024  # spares a float32 copy of a whole matrix


@dataclass(frozen=True)
class Fp8:
    """weight[..., output, input] = value of its code x scales[..., output, input // block]"""

    codes: Tensor  # uint8 [..., outputs, inputs]; torch has few operators for its float8 type
    scales: Tensor
    block: int  # a power of two; a row's last block may be short
    rounds_inputs: bool = True  # whether the model is meant to run with FP8 inputs, on cards that have them

    def __getitem__(self, index: int | slice | list[int]) -> "Fp8":
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def dense(self) -> Tensor:
        """The weights in float32."""
        # In float16's places a code's bits stand for 1/256 of its value. torch's own cast is far slower.
        values = (self.codes.view(torch.int8).short() << 7).bitwise_and_(~0x4000).view(torch.float16).float()
        scales = self.scales * 256
        if scales.shape[-1] > 1:
            scales = scales.repeat_interleave(self.block, -1)[..., : values.shape[-1]]
        return values.mul_(scales)


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint was quantized."""

    tile: tuple[int, int] | None  # the outputs and inputs that share a scale; None for whole rows
    rounds_inputs: bool

    @property
    def bytes_per_weight(self) -> float:
        return 1 + 4 / self.tile[1] if self.tile else 1

    def read(self, saved: Mapping[str, Tensor], shape: Sequence[int]) -> Fp8:
        """A matrix of that shape from its TENSORS. Raises ValueError if they are not one."""
        (outputs, inputs), codes = shape, saved["weight"]
        scales = next((saved[name] for name in SCALE_NAMES if name in saved), None)
        if scales is None:
            raise ValueError("it is saved as FP8 codes, without their scales")
        if codes.shape != (outputs, inputs) or not codes.is_floating_point():
            raise ValueError(f"it is not {list(shape)} FP8 codes")
        # transformers 5.17 widens codes as it reads them, which changes none.
        codes = codes.to(torch.float8_e4m3fn).view(torch.uint8)
        if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:  # the kernels would read 480
            raise ValueError("one of its weights is NaN")
        height, block = self.tile or (outputs if scales.numel() == 1 else 1, _whole_row(inputs))
        grid = (-(-outputs // height), -(-inputs // block))
        if not scales.is_floating_point() or scales.squeeze().shape != tuple(n for n in grid if n > 1):
            raise ValueError(f"its scales are not {list(grid)} floats")
        by_row = scales.float().view(grid).repeat_interleave(height, 0)[:outputs]
        return Fp8(codes, by_row, block, self.rounds_inputs)


def scheme_of(settings: Mapping[str, Any]) -> Scheme | None:
    """From a config.json's quantization_config. None unless it is of a form that we read."""
    if settings.get("quant_method") == KIND:
        tile, rounds_inputs = settings.get("weight_block_size", (128, 128)), True
        usual = {"fmt": "e4m3", "scale_fmt": "float", "expert_dtype": KIND}
        is_plain = all(settings.get(name) in (None, value) for name, value in usual.items())
    elif settings.get("quant_method") == "compressed-tensors" and (group := only_group(settings)):
        weights, inputs = group["weights"], group.get("input_activations")
        tile, rounds_inputs = weights.get("block_structure"), bool(inputs)
        is_plain = (
            settings.get("format") in ("float-quantized", "naive-quantized")
            and all(
                (part.get("num_bits"), part.get("type")) == (8, "float") for part in (weights, inputs) if part
            )
            and weights.get("strategy") in ("tensor", "channel", "block")
            and weights.get("symmetric", True)
        )
    else:
        return None
    match tile:
        case None if is_plain:
            return Scheme(None, rounds_inputs)
        case [int(height), int(block)] if is_plain and height > 0 and block.bit_count() == 1:
            return Scheme((height, block), rounds_inputs) if block >= _SMALLEST_BLOCK else None
    return None


def stacked(parts: Sequence[Fp8], shape: Sequence[int]) -> Fp8:
    """[experts, outputs, inputs] from each expert's matrices, in the order of their outputs."""
    codes, scales = (torch.cat([getattr(part, name) for part in parts]) for name in ("codes", "scales"))
    return replace(parts[0], codes=codes.view(*shape), scales=scales.view(*shape[:2], -1))


def quantize(weight: Tensor) -> Fp8:
    """With one scale for each row."""
    codes = torch.empty_like(weight, dtype=torch.uint8, memory_format=torch.contiguous_format)
    scales = weight.new_empty(len(weight), 1, dtype=torch.float32)
    for start in range(0, len(weight), _SLICE_ROWS):
        rows = slice(start, start + _SLICE_ROWS)
        scales[rows] = weight[rows].abs().amax(dim=1, keepdim=True).float().clamp(min=LEAST_PEAK) * (
            1 / LARGEST
        )
        codes[rows] = (weight[rows] / scales[rows]).to(torch.float8_e4m3fn).view(torch.uint8)
    return Fp8(codes, scales, _whole_row(weight.shape[1]))


def _whole_row(inputs: int) -> int:
    return max(_SMALLEST_BLOCK, 1 << (inputs - 1).bit_length())
