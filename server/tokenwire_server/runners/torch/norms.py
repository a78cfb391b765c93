"""Gives a stock model torch's own RMS norm: one launch on a GPU, where the stock one has eight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

# A few roundings in bfloat16. A norm of another kind is off by far more.
_TOLERANCE = 0.03


def _scaled(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return rms_norm(x.to(weight.device, weight.dtype), weight.shape, weight, epsilon).to(x.dtype)


def _forms(module: Any) -> list[Callable[[Tensor], Tensor]]:
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or weight is None or weight.ndim != 1 or not epsilon:
        return []
    # Gemma stores its weights less 1, and adds that in float32.
    return [partial(_scaled, weight, epsilon), partial(_scaled, weight.float() + 1, epsilon)]


@torch.inference_mode()
def fuse_norms(model: Any) -> None:
    """Each norm is tried against each form, and is left alone if it matches none."""
    for module in model.modules():
        if forms := _forms(module):
            # Off centre and uneven, to show a norm that subtracts the mean or works in groups.
            x = torch.linspace(0.5, 4, len(module.weight)).to(module.weight.device, model.dtype)[None, None]
            expected = module(x)
            distances = [(form(x).float() - expected.float()).norm().item() for form in forms]
            if expected.dtype == x.dtype and min(distances) < _TOLERANCE * expected.float().norm():
                module.forward = forms[distances.index(min(distances))]
