"""Gives the rest of a 4-bit model a fixed order of summation: attention, the LM head, other dense layers.

cuBLAS chooses its kernel by the number of rows, and attention otherwise splits a context by the batch's size.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from tokenwire_server.hf.quantized.bnb_layers import dense_weight
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.patches.patch import override
from tokenwire_server.runners.torch.patches.products import ProductTests, linear_on


def is_dense(module: Any) -> bool:
    return type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter


def install(
    modules: Sequence[Any], dtype: torch.dtype, test_attention: Callable[..., None], undo: ExitStack
) -> None:
    test_attention(batch_invariant=True)
    tests = ProductTests("dense product", dtype)
    for module in modules:
        if hasattr(module, "config"):  # as the decoder and every attention module have
            override(undo, module, "batch_invariant", True)
        if is_dense(module) and module.weight.is_contiguous():
            override(undo, module, "forward", Product(module.weight, module.bias))
            if tests.is_new(module.weight, module.bias):
                tests.check(module.forward, linear_on(dense_weight(module), module.bias))
