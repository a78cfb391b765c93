"""Linear layers: a weight in any format, a bias, and each row's adapter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.models.spec import Linear
from tokenwire_server.models.weights import Weight, dense
from tokenwire_server.models.weights.bnb import Quantized, bitsandbytes
from tokenwire_server.runners.torch.context import ForwardContext

_BITSANDBYTES_BLOCKS = [2**shift for shift in range(6, 13)]


class Product(Protocol):
    """x times the transpose of a weight, plus a bias."""

    device: torch.device

    def __call__(self, x: Tensor) -> Tensor: ...

    def matrix(self) -> Weight:
        """The weight, in the format that it came in."""


class PlainProduct:
    """Quantized weights are dequantized for each call, which bitsandbytes does for its 4-bit formats."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        self._weight, self._bias, self._state = weight, bias, None
        self.device = (weight if isinstance(weight, Tensor) else weight.codes).device
        if isinstance(weight, Quantized) and weight.values is not None:
            shape = torch.Size([len(weight.codes), 2 * weight.codes.shape[1]])
            if (block := shape[1] // weight.scales.shape[1]) in _BITSANDBYTES_BLOCKS:
                state = bitsandbytes().functional.QuantState
                self._state = state(weight.scales.flatten(), shape, weight.values, block, weight.kind)

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._weight
        if isinstance(weight, Quantized) and self._state:
            self._state.dtype = x.dtype
            y: Tensor = bitsandbytes().matmul_4bit(x, weight.codes.view(1, -1), self._state, bias=self._bias)
            return y
        if isinstance(weight, Quantized) and weight.values is None:
            weight = weight.codes * weight.scales.to(x.dtype)  # spares a copy in float32
        return linear(x, dense(weight, x.dtype), self._bias)

    def matrix(self) -> Weight:
        return self._weight


@dataclass(frozen=True)
class Projection:
    """The linear layers that are applied to one input. Calling it gives the outputs of each part."""

    parts: Sequence[Linear]
    products: Sequence[tuple[Product, Mapping[str, slice]]]  # each with its modules' columns, by path
    is_head: bool = False
    combine: Callable[[Tensor], Tensor] | None = None  # see Loader

    @property
    def device(self) -> torch.device:
        return self.products[0][0].device

    def __call__(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        outputs: dict[str, Tensor] = {}
        for product, columns in self.products:
            y = product(x := x.to(product.device))
            outputs |= {path: y[:, own] for path, own in columns.items()}
            if adapted := {path: outputs[path] for path in columns if path in context.adapted_paths}:
                context.adapt(adapted, x, self.is_head)
        own_outputs = [outputs_of(part, outputs[part.path]) for part in self.parts]
        return [*map(self.combine, own_outputs)] if self.combine else own_outputs


def outputs_of(part: Linear, y: Tensor) -> Tensor:
    """A part's outputs among its module's. One that has a single run is a view of [rows, repeats, run]."""
    if not part.runs:
        return y[:, part.first_output : part.first_output + part.outputs]
    runs = [y.unflatten(1, (-1, part.period))[..., first : first + length] for first, length in part.runs]
    return runs[0] if len(runs) == 1 else torch.cat([run.flatten(1) for run in runs], dim=1)


def joined(weights: Sequence[Any]) -> Weight | None:
    """One matrix with the rows of all. None unless their formats agree."""
    first = weights[0]
    if len({type(weight) for weight in weights}) > 1:
        return None
    if isinstance(first, Tensor):
        return torch.cat(list(weights)) if len({weight.dtype for weight in weights}) == 1 else None
    by_row: Any = {}
    for name, value in vars(first).items():
        values = [getattr(weight, name) for weight in weights]
        if name in ("codes", "scales", "zeros"):
            if len({(each.shape[1], each.dtype) for each in values}) > 1:
                return None
            by_row[name] = torch.cat(values)
        elif not all(_same(value, each) for each in values):
            return None
    whole: Weight = replace(first, **by_row)
    return whole


def _same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other)
    return one == other
