"""Runs a transformers model's float32 linear layers on oneDNN, which torch ships.

torch would use MKL, which takes twice as long on AMD's CPUs. The weights stay ordinary tensors, so tied
embeddings are not copied, and adapters can read them.
"""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from tokenwire_server.hf import placed
from tokenwire_server.runners.cpu.build import cpu_features

log = logging.getLogger(__name__)


def _product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not x.numel():  # an expert that no row chose
        return linear(x, weight, bias)
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", (), "")
    return y


def use_onednn(model: Any) -> None:
    """Change the layers that gain from it. Their weights must not be cast or moved afterwards."""
    if placed.devices_of(model) != {torch.device("cpu")} or "AuthenticAMD" not in cpu_features():
        return
    try:
        _product(torch.ones(2, 2), None, torch.ones(1, 2))
    except Exception as error:  # the operator is private to torch
        log.warning("the linear layers stay on torch's own product, because oneDNN's failed: %s", error)
        return
    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and module.weight.dtype == torch.float32:
            weight = module.weight.data.T if type(module) is Conv1D else module.weight.data
            module.forward = partial(_product, weight, module.bias)
