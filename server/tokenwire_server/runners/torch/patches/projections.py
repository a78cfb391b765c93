"""Linear layers that share an input, such as Q, K and V, as one product."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models.spec import Linear
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.kernels.linear.four_bit import FourBit
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.patches.invariance import is_dense
from tokenwire_server.runners.torch.patches.products import ProductTests


class Projections:
    """Gives each layer's output for x, with its adapters. All are [rows, width].

    Layers whose weights cannot be joined, such as 8-bit ones, are called one by one.
    """

    def __init__(self, model: Any, hooks: AdapterHooks, linears: Sequence[Linear]) -> None:
        self._linears, self._hooks = linears, hooks
        self._modules = {part.path: model.get_submodule(part.path) for part in linears}
        self._widths = [module.out_features for module in self._modules.values()]
        self.product = _joined(list(self._modules.values())) if len(self._modules) > 1 else None

    def __call__(self, x: Tensor) -> list[Tensor]:
        if self.product:
            outputs = dict(zip(self._modules, self.product(x).split(self._widths, dim=1), strict=True))
            with lora.joined():
                for path, output in outputs.items():
                    self._hooks.adapt_output(path, x, output)
        else:
            outputs = {path: module(x) for path, module in self._modules.items()}
        return [outputs[part.path][:, part.rows()] for part in self._linears]

    def self_test(self, tests: ProductTests) -> None:
        """The joined product against its parts, which have been tested already."""
        product, modules = self.product, self._modules.values()
        if isinstance(product, Product) and tests.is_new(product.weight, product.bias):
            tests.check(product, lambda x: torch.cat([module.forward(x) for module in modules], dim=1))


def _joined(modules: Sequence[Any]) -> Callable[[Tensor], Tensor] | None:
    biases = [module.bias for module in modules if module.bias is not None]
    if len(biases) not in (0, len(modules)):
        return None
    bias = torch.cat(biases) if biases else None
    weights = [module.forward.weight for module in modules if isinstance(module.forward, Product)]
    if all(map(is_dense, modules)):
        weight = _gather([module.weight for module in modules])
        return Product(weight, bias) if weights else partial(linear, weight=weight, bias=bias)
    four_bit = [weight for weight in weights if isinstance(weight, FourBit)]
    if len(four_bit) == len(modules) and (joined := _joined_four_bit(four_bit)):
        return Product(joined, bias)
    return None


def _joined_four_bit(weights: Sequence[FourBit]) -> FourBit | None:
    first = weights[0]
    if not all(
        (weight.block, weight.group) == (first.block, first.group)
        and _same(weight.values, first.values)
        and _same(weight.order, first.order)
        for weight in weights
    ):
        return None
    return replace(
        first,
        codes=_gather([weight.codes for weight in weights]),
        scales=_gather([weight.scales for weight in weights]),
        zeros=None if first.zeros is None else _gather([weight.zeros for weight in weights]),
    )


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and torch.equal(one, other))


@torch.inference_mode(False)  # a parameter cannot take an inference tensor's memory
def _gather(tensors: Sequence[Any]) -> Tensor:
    """Concatenate tensors and make each a view of the result, so that no weight is held twice."""
    whole = torch.cat([tensor.data for tensor in tensors])
    for tensor, part in zip(tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
        tensor.data = part
    return whole
