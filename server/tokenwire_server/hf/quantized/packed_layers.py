"""Quantizes full-precision weights for --quantize, in plain torch. The native kernels give the same bits."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tokenwire_server.hf.mapped_weights import discard
from tokenwire_server.hf.quantized.bnb_layers import Quantized, bitsandbytes, four_bit_parts
from tokenwire_server.hf.quantized.packed_tensor import PackedTensor
from tokenwire_server.models.weights import int4
from tokenwire_server.models.weights.int4 import Int4, Int4Weight

# Takes [outputs, inputs] weights, and int8, int4 or nf4.
Quantizer = Callable[[Tensor, str], Quantized | Int4]

_SLICE_ROWS = 1024  # spares a float32 copy of a whole matrix


class Int8Weight(PackedTensor):
    """A linear layer's weights with the codes that bitsandbytes would give it, which is slow to import."""

    packed: Quantized

    @staticmethod
    def shape_of(packed: Quantized) -> tuple[int, ...]:
        return tuple(packed.codes.shape)

    def dense(self) -> Tensor:
        return self.packed.dense().to(self.dtype)


def quantize(weight: Tensor, kind: str) -> Quantized | Int4:
    """The reference Quantizer."""
    if kind == int4.KIND:
        return int4.quantize(weight)
    if kind == "int8":
        return _to_int8(weight)
    return four_bit_parts(*bitsandbytes().functional.quantize_4bit(weight.contiguous(), quant_type="nf4"))


def _to_int8(weight: Tensor) -> Quantized:
    """With one scale for each output. It rounds as bitsandbytes does, which is to float16 first."""
    codes = torch.empty(weight.shape, dtype=torch.int8)
    peaks = torch.empty(len(weight), 1)
    for start in range(0, len(weight), _SLICE_ROWS):
        rows = slice(start, start + _SLICE_ROWS)
        values = weight[rows].half().float()
        peaks[rows] = values.abs().amax(dim=1, keepdim=True)
        codes[rows] = (values * (peaks[rows].clamp(min=1e-30).reciprocal() * 127)).round()
    return Quantized(codes, peaks / 127, None)


def quantize_layers(model: Any, kind: str, quantizer: Quantizer = quantize) -> None:
    """Make int8 or int4 of the linear layers that transformers would give to bitsandbytes."""
    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    uses = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    holder = Int4Weight if kind == int4.KIND else Int8Weight
    for path, module in model.named_modules():
        if type(module) in (torch.nn.Linear, Conv1D) and should_convert_module(path, kept):
            stock = module.weight.data
            if type(module) is Conv1D:  # no fast path reads one
                module.weight.data = quantizer(stock.T, kind).dense().T.to(stock.dtype).contiguous()
                continue
            module.weight = holder(quantizer(stock, kind), stock.dtype).as_parameter()
            if stock.is_cpu and uses[stock.data_ptr()] == 1:
                discard(stock)
    model.config.quantization_config = {"quant_method": kind}
