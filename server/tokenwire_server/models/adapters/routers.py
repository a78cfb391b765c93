"""Finds routers, and reaches the logits inside them.

Most of transformers' routers hold a bare weight and choose their experts in the same call, so a forward hook
would come too late.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_CLASS_NAME = re.compile(r"Router|Gate$")


class RouterLogits(TorchFunctionMode):
    """While active, calls `adapt` with the input and the output of each `linear`, which it may change."""

    def __init__(self, adapt: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._adapt = adapt

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is linear:
            self._adapt(args[0], output)
        return output


def router_shape(module: Any) -> tuple[int, int] | None:
    """A router's (experts, inputs); None for another module, or if RouterLogits would miss its logits."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if not _CLASS_NAME.search(type(module).__name__) or weight is None or weight.ndim != 2:
        return None
    products: list[tuple[int, int]] = []
    try:
        with torch.inference_mode(), RouterLogits(lambda x, y: products.append((y.shape[-1], x.shape[-1]))):
            module(weight.new_zeros(1, 1, weight.shape[1]))
    except Exception:  # it takes other arguments
        return None
    return products[0] if products == [weight.shape] else None
