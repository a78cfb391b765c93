"""Runs a transformers model's float32 linear layers on oneDNN, where that halves their time."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tokenwire_server.hf import placed
from tokenwire_server.hf.mapped_weights import discard
from tokenwire_server.hf.quantized.packed_tensor import PackedTensor
from tokenwire_server.runners.torch import onednn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Blocked:
    codes: Tensor  # [outputs, inputs], in oneDNN's layout
    is_transposed: bool  # in its module

    def dense(self) -> Tensor:
        return self.codes.to_dense()


class _BlockedWeight(PackedTensor):
    """Stands in for the weight, which a model or an adapter may read."""

    packed: _Blocked

    @staticmethod
    def shape_of(packed: _Blocked) -> tuple[int, ...]:
        return tuple(packed.codes.shape[:: -1 if packed.is_transposed else 1])

    def dense(self) -> Tensor:
        return super().dense().T.contiguous() if self.packed.is_transposed else super().dense()


def _product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not x.numel():  # an expert that no row chose
        return x.new_empty(*x.shape[:-1], len(weight))
    return onednn.product(x, weight, bias)


def use_onednn(model: Any) -> None:
    """Change the layers that gain from it. The model must not be cast or moved afterwards."""
    if placed.devices_of(model) != {torch.device("cpu")} or not onednn.is_mkl_slow():
        return
    try:
        _product(onednn.packed(torch.ones(2, 2)), None, torch.ones(1, 2))
    except Exception as error:  # the operators are private to torch
        log.warning("the linear layers stay on torch's own product, because oneDNN's failed: %s", error)
        return
    uses = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if type(module) not in (torch.nn.Linear, Conv1D) or module.weight.dtype != torch.float32:
            continue
        floats, is_transposed = module.weight.data, type(module) is Conv1D
        weight = floats.T if is_transposed else floats
        # A tied head keeps its layout, or the embeddings would be held twice.
        if uses[floats.data_ptr()] == 1:
            weight = onednn.packed(weight)
            module.weight = _BlockedWeight(_Blocked(weight, is_transposed), floats.dtype).as_parameter()
            discard(floats)
        module.forward = partial(_product, weight, module.bias)
