"""Finds routers, and reaches the logits inside them.

Most of transformers' routers hold a bare weight and choose their experts in the same call, so a forward hook
would come too late.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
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
        self.weights: list[Tensor] = []  # of those calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is linear:
            self.weights.append(args[1])
            self._adapt(args[0], output)
        return output


def router_shape(module: Any) -> tuple[int, int] | None:
    """A router's (experts, inputs); None for another module, or if RouterLogits would miss its logits."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if not _CLASS_NAME.search(type(module).__name__) or weight is None or weight.ndim != 2:
        return None
    logits = RouterLogits(lambda *_: None)
    with suppress(Exception), torch.inference_mode(), logits:  # a router may need more arguments
        module(weight.new_zeros(1, 1, weight.shape[1]))
    # A LoRA on the weight adds to the logits only if the weight is used as it is.
    if len(logits.weights) != 1 or not torch.equal(logits.weights[0].float(), weight.float()):
        return None
    return weight.shape[0], weight.shape[1]
