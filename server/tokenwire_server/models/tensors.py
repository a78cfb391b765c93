"""Finds the tensors that a ModelSpec names in a loaded model."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # those of weights that are not quantized


def holder_at(model: Any, path: str) -> Any:
    """The module or the tensor at a path."""
    return attrgetter(path)(model)


def weight_at(model: Any, path: str) -> Any:
    """The tensor at a path, or the weight of the module there."""
    found = holder_at(model, path)
    return found if isinstance(found, Tensor) else found.weight


def bias_at(model: Any, path: str) -> Tensor | None:
    """The bias that goes with that weight. A stack of experts has it beside itself."""
    suffix = "_bias" if isinstance(holder_at(model, path), Tensor) else ".bias"
    owner, _, name = (path + suffix).rpartition(".")
    bias: Tensor | None = getattr(holder_at(model, owner), name, None)
    return bias
