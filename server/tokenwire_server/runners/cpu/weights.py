"""A model's linear layers and embedding tables, packed for the kernels."""

from ctypes import CDLL
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models.adapters.low_rank import BaseLayer
from tokenwire_server.models.quantization import is_quantized, quantized_parts, to_int8
from tokenwire_server.models.spec import Embedding, Linear, ModelSpec
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer, discard


class PackedWeights:
    """Each part of a fused layer is a matrix of its own. Tied weights are packed once."""

    def __init__(self, spec: ModelSpec, model: Any, library: CDLL, consume: bool, int8_head: bool) -> None:
        """With `consume`, each stock weight is discarded once packed, so that memory never holds both."""
        self._library = library
        self._packer = Packer(library)
        self._in_float32 = model.dtype == torch.float32
        self._biases: dict[str, Tensor | None] = {}
        self._dense: dict[tuple[int, int], abi.Matrix] = {}  # by the stock weight's address and first row
        # The index of each linear layer in `matrices`, and in an adapter's table.
        self.numbers = {linear: number for number, linear in enumerate(spec.all(Linear))}
        self.parts = spec.linears_by_path()
        self.matrices = (abi.Matrix * len(self.numbers))()
        self.tables: dict[str, abi.Matrix] = {}

        # The largest go first, while the least else has been read.
        embeddings = [embedding.path for embedding in spec.all(Embedding)]
        paths = list(dict.fromkeys([spec.head.path, *embeddings, *self.parts]))
        last_use = {model.get_submodule(path).weight.data_ptr(): path for path in paths}
        for path in paths:
            module = model.get_submodule(path)
            if path in embeddings:
                self.tables[path] = self._pack_dense(module.weight.data)
            else:
                self._pack_linear(path, module, int8_head and path == spec.head.path)
            if consume and last_use[module.weight.data_ptr()] == path:
                discard(module.weight.data)

    def layers(self) -> dict[str, BaseLayer]:
        """The linear layers as the stock model has them, fused ones whole."""
        return {
            path: BaseLayer(
                (sum(part.outputs for part in parts), parts[0].inputs),
                self._biases[path],
                partial(self._unpack, parts),
            )
            for path, parts in self.parts.items()
        }

    def _pack_linear(self, path: str, module: Any, as_int8: bool) -> None:
        bias = self._biases[path] = None if module.bias is None else module.bias.clone()
        quantized = None
        if is_quantized(module):
            quantized = quantized_parts(module)
        elif as_int8:
            quantized = to_int8(module.weight)
        for part in self.parts[path]:
            rows, number = part.rows(), self.numbers[part]
            if quantized:
                own = replace(quantized, codes=quantized.codes[rows], scales=quantized.scales[rows])
                self.matrices[number] = self._packer.quantized(own, self._in_float32)
            else:
                self.matrices[number] = self._pack_dense(module.weight.data, part)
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
