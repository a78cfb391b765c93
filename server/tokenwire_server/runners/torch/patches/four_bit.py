"""Runs nf4, fp4 and int4 layers on the product kernel, with their codes repacked in place."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf.quantized.bnb_layers import (
    dense_weight,
    four_bit_parts,
    is_quantized,
    quantized_parts,
)
from tokenwire_server.models.weights.int4 import Int4, Int4Weight
from tokenwire_server.runners.torch.kernels.linear.four_bit import FourBit, repack, saved_codes
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.patches.patch import override
from tokenwire_server.runners.torch.patches.products import ProductTests, linear_on


def is_four_bit(module: Any) -> bool:
    if is_quantized(module):
        return hasattr(module.weight, "quant_state")
    return isinstance(getattr(module, "weight", None), Int4Weight)


def install(modules: Sequence[Any], dtype: torch.dtype, undo: ExitStack) -> None:
    tests = ProductTests("4-bit", dtype)
    for module in modules:
        saved = saved_weight(module)
        # The reference is read before the repacking, so that the test covers that too.
        reference = linear_on(dense_weight(module), module.bias) if tests.is_new(saved, module.bias) else None
        weight = repack(saved, dtype)
        if weight.group:
            undo.callback(_restore, weight)
            override(undo, module, "read_repacked", partial(_dense, module, weight))
        override(undo, module, "forward", Product(weight, module.bias))
        if reference:
            tests.check(module.forward, reference)


def saved_weight(module: Any) -> FourBit:
    """It shares the layer's codes. `data` is no view, which would keep its base once layers are joined."""
    if is_quantized(module):
        parts = quantized_parts(module)
        return FourBit(module.weight, parts.scales.contiguous().data, values=parts.values)
    packed = module.weight.packed
    codes, scales, zeros = (part.contiguous().data for part in (packed.codes, packed.scales, packed.zeros))
    module.weight.packed = Int4(codes, scales, zeros, packed.order)
    return FourBit(codes, scales, zeros=zeros, order=packed.order)


@torch.inference_mode()
def _restore(weight: FourBit) -> None:
    weight.bytes.copy_(saved_codes(weight))


def _dense(module: Any, weight: FourBit) -> Tensor:
    """The weights as they were saved, for a DoRA that is loaded while serving. A card may have no room."""
    codes = saved_codes(weight)
    if is_quantized(module):
        parts = four_bit_parts(codes, module.weight.quant_state)
    else:
        parts = replace(module.weight.packed, codes=codes)
    on_the_host = {name: part.cpu() for name, part in vars(parts).items() if part is not None}
    return replace(parts, **on_the_host).dense()
