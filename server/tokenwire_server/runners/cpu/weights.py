"""A model's linear layers and embedding tables, packed for the kernels."""

from collections import defaultdict
from collections.abc import Mapping
from ctypes import CDLL
from itertools import accumulate

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.spec import Embedding, Linear, ModelSpec
from tokenwire_server.models.weights import Weight, Weights, dense
from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.calibration import NO_CALIBRATION, Calibration
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.models.weights.mxfp4 import Mxfp4
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer
from tokenwire_server.runners.cpu.quantizer import quantize_with

# The kernels take one scale for a step of bitsandbytes' 4-bit codes, which is this deep.
_SMALLEST_BLOCK = 4


class PackedWeights:
    """Each part of a fused layer, and each expert, is a matrix of its own. Tied weights are packed once."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        library: CDLL,
        kinds: Mapping[str, str],
        shared: "PackedWeights | None" = None,
        calibration: Calibration = NO_CALIBRATION,
    ) -> None:
        """`kinds` says by path what to quantize to. The embedding and the LM head may be `shared`'s."""
        self._library, self._shared, self._calibration = library, shared, calibration
        self._packer = Packer(library)
        self._dtype, self._in_float32 = weights.dtype, weights.dtype == torch.float32
        self._act_orders: dict[str, bytes | None] = {}  # of the int4 layers
        # The index of each linear layer, or of its first expert, in `matrices` and in an adapter's table.
        linears = spec.all(Linear)
        *starts, count = accumulate((linear.experts or 1 for linear in linears), initial=0)
        self.numbers = dict(zip(linears, starts, strict=True))
        self.parts = spec.linears_by_path()
        self.matrices = (abi.Matrix * count)()
        self.tables: dict[str, abi.Matrix] = {**shared.tables} if shared else {}
        known = {*self.tables, *(shared.parts if shared else ())}
        if shared and spec.head:
            self.matrices[self.numbers[spec.head]] = shared.matrices[shared.numbers[spec.head]]

        # A tensor is held twice while it is packed, so the largest go first, while the least else is held.
        users = defaultdict(list)
        for part in filter(None, (*spec.all(Embedding), spec.head, *linears)):
            if part.path not in known:
                users[weights.entry(part.path)].append(part.path)
        for entry, paths in users.items():
            self._pack(entry.read(), [*dict.fromkeys(paths)], weights, kinds)
        for group in spec.sharing_an_input():  # the kernels reorder and round an input once
            if len({self._act_orders[part.path] for part in group if part.path in self._act_orders}) > 1:
                raise UnsupportedError(f"{group[0].path} and a layer beside it have different act-orders")

    @property
    def total_bytes(self) -> int:
        return self._packer.total_bytes

    def dense_at(self, path: str) -> Tensor:
        """A linear module's weights in float32, with the parts of a fused one together again."""
        parts = self.parts[path]
        weight = torch.empty(sum(part.outputs for part in parts), parts[0].inputs, dtype=torch.float32)
        for part in parts:
            matrix = self.matrices[self.numbers[part]]
            padded = torch.empty(matrix.outputs, matrix.depth, dtype=torch.float32)
            self._library.tokenwire_unpack(matrix, padded.data_ptr())
            if len(parts) == 1:  # spares a copy of the head
                return padded[: part.outputs]
            weight[part.rows()] = padded[: part.outputs]
        return weight

    def _pack(self, weight: Weight, paths: list[str], weights: Weights, kinds: Mapping[str, str]) -> None:
        """Pack one tensor for each path that has it. An embedding table's comes first."""
        table = None
        for path in paths:
            if path not in self.parts:
                if (kind := kinds.get(path)) and isinstance(weight, Tensor):
                    weight = quantize_with(self._library, weight, kind)
                self.tables[path] = table = table or self._matrix(weight)
                continue
            parts, bias, kind = self.parts[path], weights.bias(path), kinds.get(path)
            for expert in range(parts[0].experts or 1):
                own, own_bias = weight, bias
                if parts[0].experts:
                    own, own_bias = _expert(weight, expert, parts[0]), None if bias is None else bias[expert]
                if kind and isinstance(own, Tensor | Fp8):
                    floats = own if isinstance(own, Tensor) else dense(own, self._dtype)
                    importance = self._calibration.importance_at(path, expert)
                    own = quantize_with(self._library, floats, kind, importance)
                for part in parts:
                    self._check(own, part)
                    rows, number = part.rows(), self.numbers[part] + expert
                    self.matrices[number] = table if table and not kind else self._matrix(own[rows])
                    if own_bias is not None:
                        matrix = self.matrices[number]
                        matrix.bias = self._packer.floats(own_bias[rows], matrix.outputs)

    def _check(self, weight: Weight, part: Linear) -> None:
        if isinstance(weight, Quantized) and weight.values is not None and part.inputs % _SMALLEST_BLOCK:
            raise UnsupportedError(f"the 4-bit blocks of {part.path} run across its rows")
        if isinstance(weight, Int4):
            self._act_orders[part.path] = None if weight.order is None else weight.order.numpy().tobytes()

    def _matrix(self, weight: Weight) -> abi.Matrix:
        match weight:
            case Quantized():
                return self._packer.quantized(weight, self._in_float32)
            case Int4():
                return self._packer.int4(weight, self._in_float32)
            case Mxfp4():
                return self._packer.mxfp4(weight, self._in_float32)
            case Fp8():
                return self._packer.fp8(weight, self._dtype == torch.bfloat16)
        return self._packer.matrix(weight)


def _expert(stack: Weight, expert: int, part: Linear) -> Weight:
    """One expert's weights, as [outputs, inputs]."""
    if isinstance(stack, Mxfp4 | Fp8):
        return stack[expert]
    assert isinstance(stack, Tensor)
    return stack[expert].T if part.transposed else stack[expert]
