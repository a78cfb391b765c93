"""Reads the weights of a decoder's parts, in the form that plain torch or the kernels compute with."""

from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models import rope
from tokenwire_server.models.spec import KeysAndValues, Linear, ModelSpec, Norm, Rope
from tokenwire_server.models.weights import Entry, Weight, Weights, dense, moved
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder.linear import PlainProduct, Product, Projection, joined
from tokenwire_server.runners.torch.operations import RmsNorm, Routing

# Multiplies each row by its expert's weights.
StackProduct = Callable[[Tensor, Routing, ForwardContext], Tensor]


class Loader:
    def __init__(self, spec: ModelSpec, weights: Weights, use_kernels: bool) -> None:
        self.weights, self._joins = weights, use_kernels
        self._widths = {path: sum(p.outputs for p in parts) for path, parts in spec.linears_by_path().items()}
        # cuBLAS picks its kernel by the number of rows, so these models' dense layers use our kernel too.
        formats = {entry.format for entry in weights.entries.values()}
        self.batch_invariant = use_kernels and not formats.isdisjoint(("nf4", "fp4", "int4", "fp8"))
        self._new_product: Callable[[Weight, Tensor | None], Product] = PlainProduct
        if use_kernels:
            from tokenwire_server.runners.torch.kernels.linear.tested import TestedProducts

            self._new_product = TestedProducts(weights.dtype, self.batch_invariant, PlainProduct)
        self._tables: dict[Entry, Tensor] = {}
        self._frequencies: dict[tuple[Rope, torch.device], Tensor] = {}
        self._modules: dict[str, tuple[Product, slice]] = {}
        self.devices: dict[str, torch.device] = {}  # of the layers that take adapters
        self.cache_numbers = count()
        self.stored: dict[KeysAndValues, int] = {}  # the cache's layer number for each K and V in use

    def finish(self) -> None:
        """Let go of the weights, which a bridge may still hold in memory."""
        del self.weights, self._tables

    def table(self, path: str) -> Tensor:
        """An embedding table, which a tied head then shares."""
        table = self._tables[self.weights.entry(path)] = self.weights.floats(path)
        return table

    def look_up(self, path: str, table: Tensor, token_ids: Tensor) -> Tensor:
        return table.index_select(0, token_ids)

    def combine(self, path: str) -> Callable[[Tensor], Tensor] | None:
        """In a shard, what makes that layer's whole output from each rank's."""
        return None

    def norm(self, norm: Norm | None, device: torch.device) -> RmsNorm | None:
        if not norm:
            return None
        weight = self.weights.floats(norm.path).float() if norm.path else torch.ones(norm.size)
        return RmsNorm(((weight + norm.offset) * norm.scale).to(device), norm.epsilon)

    def frequencies(self, spec: Rope, device: torch.device) -> Tensor:
        """A rope's frequencies. Its layers share one tensor, whose id keys a step's cache of angles."""
        if (spec, device) not in self._frequencies:
            self._frequencies[spec, device] = rope.frequency_table(spec).to(device)
        return self._frequencies[spec, device]

    def projection(self, *parts: Linear, is_head: bool = False, widen: bool = False) -> Projection:
        """The projection of linear layers that share an input. `widen` holds its weights in float32."""
        paths = list(dict.fromkeys(part.path for part in parts))
        entries = list(map(self.weights.entry, paths))
        matrices = [self._tables[entry] if entry in self._tables else entry.read() for entry in entries]
        biases = list(map(self.weights.bias, paths))
        if widen:
            matrices, biases = list(map(dense, matrices)), [b if b is None else b.float() for b in biases]
        if self._joins and len(paths) > 1 and (whole := joined(matrices)) is not None:
            products = [self._product(paths, whole, self._joined_bias(paths, biases))]
        else:
            products = [self._product([p], m, b) for p, m, b in zip(paths, matrices, biases, strict=True)]
        return Projection(parts, products, is_head, self.combine(parts[0].path))

    def stack(self, spec: Linear) -> StackProduct:
        """The product of a linear layer that each expert has."""
        saved = self.weights.entry(spec.path).read()
        assert isinstance(saved, Tensor | Fp8)
        stack = saved.mT if isinstance(saved, Tensor) and spec.transposed else saved
        self.devices[spec.path] = (saved.codes if isinstance(saved, Fp8) else saved).device
        return lambda x, routing, context: context.grouped_linear(x, stack, routing)

    def dense_at(self, path: str) -> Tensor:
        """A linear module's weights in float32. On the CPU, since a card may have no room."""
        product, rows = self._modules[path]
        matrix: Any = product.matrix()
        return dense(moved(matrix[rows], "cpu"))

    def _product(
        self, paths: Sequence[str], weight: Weight, bias: Tensor | None
    ) -> tuple[Product, dict[str, slice]]:
        product, ends = (
            self._new_product(weight, bias),
            list(accumulate(self._widths[path] for path in paths)),
        )
        columns = {path: slice(end - self._widths[path], end) for path, end in zip(paths, ends, strict=True)}
        for path, own in columns.items():
            self._modules[path], self.devices[path] = (product, own), product.device
        return product, columns

    def _joined_bias(self, paths: Sequence[str], biases: Sequence[Tensor | None]) -> Tensor | None:
        if (found := next((bias for bias in biases if bias is not None), None)) is None:
            return None
        pairs = zip(paths, biases, strict=True)
        return torch.cat([found.new_zeros(self._widths[path]) if b is None else b for path, b in pairs])
