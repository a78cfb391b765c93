"""An encoder-decoder model's linear layers: joined, packed for oneDNN on a CPU, and with each row's LoRA."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.lora.low_rank import BaseLayer
from tokenwire_server.models.weights import Weight, Weights, dense, moved
from tokenwire_server.runners.torch import onednn
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.decoder.linear import PlainProduct, Product, joined

AdaptedRows = Sequence[tuple[slice, PlacedAdapter]]


class PackedProduct:
    """The weight is in oneDNN's own layout. torch's `linear` would pack it again in each call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.device, self._weight, self._bias = weight.device, onednn.packed(weight), bias

    def __call__(self, x: Tensor) -> Tensor:
        return onednn.product(x, self._weight, self._bias)

    def matrix(self) -> Weight:
        return self._weight.to_dense()


def _product(weight: Any, bias: Tensor | None) -> Product:
    is_packable = isinstance(weight, Tensor) and onednn.can_pack(weight)
    return (PackedProduct if is_packable else PlainProduct)(weight, bias)


class JoinedLinear:
    """The linear layers that share an input. Their outputs come side by side."""

    def __init__(self, paths: Sequence[str], weights: Weights) -> None:
        entries, biases = [*map(weights.entry, paths)], [*map(weights.bias, paths)]
        ends = pairwise(accumulate((entry.shape[0] for entry in entries), initial=0))
        self._columns = {path: slice(*bounds) for path, bounds in zip(paths, ends, strict=True)}
        self._dtype, matrices = entries[0].dtype, [entry.read() for entry in entries]
        if (whole := matrices[0] if len(paths) == 1 else joined(matrices)) is None:
            raise UnsupportedError(f"the formats of {', '.join(paths)} differ")
        present = [bias for bias in biases if bias is not None]
        self._product = _product(whole, torch.cat(present) if present else None)
        self.base_layers = {
            path: BaseLayer((entry.shape[0], entry.shape[1]), bias, partial(self._dense, path))
            for path, entry, bias in zip(paths, entries, biases, strict=True)
        }

    def __call__(self, x: Tensor, adapted: AdaptedRows) -> Tensor:
        y = self._product(x if x.dtype == self._dtype else x.to(self._dtype))
        for rows, adapter in adapted:
            for path, columns in self._columns.items():
                if update := adapter.updates.get(path):
                    update.apply(x[rows], y[rows, columns])
        return y

    def _dense(self, path: str) -> Tensor:
        matrix: Any = self._product.matrix()
        return dense(moved(matrix[self._columns[path]], "cpu"))
