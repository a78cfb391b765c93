"""A model's linear layers and embedding tables, packed for the kernels."""

from collections.abc import Iterable, Mapping
from ctypes import CDLL
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf.mapped_weights import discard
from tokenwire_server.hf.quantized.bnb_layers import (
    Quantized,
    is_quantized,
    linear_shape,
    quantized_parts,
)
from tokenwire_server.hf.quantized.packed_tensor import PackedTensor
from tokenwire_server.models.lora.low_rank import BaseLayer
from tokenwire_server.models.spec import Embedding, Linear, ModelSpec
from tokenwire_server.models.tensors import bias_at, holder_at, weight_at
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.models.weights.mxfp4 import Mxfp4, Mxfp4Stack
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer
from tokenwire_server.runners.cpu.quantizer import quantize_with

_Weight = Tensor | Quantized | Int4 | Mxfp4


class PackedWeights:
    """Each part of a fused layer, and each expert, is a matrix of its own. Tied weights are packed once."""

    def __init__(
        self, spec: ModelSpec, model: Any, library: CDLL, consume: bool, kinds: Mapping[str, str]
    ) -> None:
        """`kinds` says by path what to quantize to. With `consume`, stock weights are discarded as packed."""
        self._library = library
        self._packer = Packer(library)
        self._in_float32 = model.dtype == torch.float32
        self._biases: dict[str, Tensor | None] = {}  # of the linear modules
        self._dense: dict[tuple[int, int], abi.Matrix] = {}  # by the stock weight's address and first row
        # The index of each linear layer, or of its first expert, in `matrices` and in an adapter's table.
        linears = spec.all(Linear)
        *starts, count = accumulate((linear.experts or 1 for linear in linears), initial=0)
        self.numbers = dict(zip(linears, starts, strict=True))
        self.parts = spec.linears_by_path()
        self.matrices = (abi.Matrix * count)()
        self.tables: dict[str, abi.Matrix] = {}

        # The largest go first, while the least else has been read.
        embeddings = [embedding.path for embedding in spec.all(Embedding)]
        paths = list(dict.fromkeys([spec.head.path, *embeddings, *self.parts]))
        last_use = {_stored(weight_at(model, path))[0].data_ptr(): path for path in paths}
        for path in paths:
            weight = weight_at(model, path).data
            if path in embeddings:
                self.tables[path] = self._pack_dense(weight)
            else:
                self._pack_linear(model, path, kinds.get(path))
            if consume and last_use[_stored(weight)[0].data_ptr()] == path:
                for tensor in _stored(weight):
                    discard(tensor)

    def layers(self) -> dict[str, BaseLayer]:
        """The layers that can take an adapter, as the stock model has them: fused ones whole."""
        layers = {}
        for path, parts in self.parts.items():
            shape = (sum(part.outputs for part in parts), parts[0].inputs)
            if path in self._biases:
                layers[path] = BaseLayer(shape, self._biases[path], partial(self._unpack, parts))
            else:
                layers[path] = BaseLayer(shape, experts=parts[0].experts)
        return layers

    def _pack_linear(self, model: Any, path: str, kind: str | None) -> None:
        holder, weight, bias = holder_at(model, path), weight_at(model, path).data, bias_at(model, path)
        parts = self.parts[path]
        if linear_shape(holder):
            self._biases[path] = None if bias is None else bias.clone()
        if is_quantized(holder):
            self._pack_parts(parts, 0, quantized_parts(holder), bias)
        elif isinstance(weight, PackedTensor) and not parts[0].experts:
            self._pack_parts(parts, 0, weight.packed, bias)
        elif not parts[0].experts:
            self._pack_parts(parts, 0, self._quantized(weight, kind), bias)
        else:
            for expert, own in enumerate(self._experts(weight, parts[0].transposed, kind)):
                self._pack_parts(parts, expert, own, None if bias is None else bias[expert])

    def _quantized(self, weight: Tensor, kind: str | None) -> _Weight:
        return quantize_with(self._library, weight, kind) if kind else weight

    def _experts(self, stack: Tensor, transposed: bool, kind: str | None) -> Iterable[_Weight]:
        """Each expert's [outputs, inputs] weights, in the form that they are packed from."""
        if isinstance(stack, Mxfp4Stack):
            return (stack.packed[expert] for expert in range(len(stack)))
        return (self._quantized(own, kind) for own in (stack.mT if transposed else stack))

    def _pack_parts(self, parts: list[Linear], expert: int, weight: _Weight, bias: Tensor | None) -> None:
        for part in parts:
            rows, number = part.rows(), self.numbers[part] + expert
            if isinstance(weight, Quantized):
                own = replace(weight, codes=weight.codes[rows], scales=weight.scales[rows])
                self.matrices[number] = self._packer.quantized(own, self._in_float32)
            elif isinstance(weight, Int4):
                self.matrices[number] = self._packer.int4(weight[rows], self._in_float32)
            elif isinstance(weight, Mxfp4):
                self.matrices[number] = self._packer.mxfp4(weight[rows], self._in_float32)
            else:
                self.matrices[number] = self._pack_dense(weight, part)
            if bias is not None:
                self.matrices[number].bias = self._packer.floats(bias[rows], self.matrices[number].outputs)

    def _pack_dense(self, weight: Tensor, part: Linear | None = None) -> abi.Matrix:
        key = (weight.data_ptr(), part.first_output if part else 0)
        if key not in self._dense:
            self._dense[key] = self._packer.matrix(weight[part.rows()] if part else weight)
        return self._dense[key]

    def _unpack(self, parts: list[Linear]) -> Tensor:
        weight = torch.empty(sum(part.outputs for part in parts), parts[0].inputs, dtype=torch.float32)
        for part in parts:
            matrix = self.matrices[self.numbers[part]]
            padded = torch.empty(matrix.outputs, matrix.depth, dtype=torch.float32)
            self._library.tokenwire_unpack(matrix, padded.data_ptr())
            if len(parts) == 1:  # spares a copy of the head
                return padded[: part.outputs]
            weight[part.rows()] = padded[: part.outputs]
        return weight


def _stored(weight: Tensor) -> tuple[Tensor, ...]:
    """The tensors that hold a weight's bytes."""
    return (weight.packed.codes, weight.packed.scales) if isinstance(weight, PackedTensor) else (weight,)
