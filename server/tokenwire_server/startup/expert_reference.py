"""Gives the stock model the experts that the native runner has, so that the two can be compared."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenwire_server.hf.quantized.packed_layers import quantize


class NativeExperts(TorchFunctionMode):
    """While active, each expert is quantized and restored as it is read, so that no stack is ever copied."""

    def __init__(self, model: Any, kind: str, widen: bool) -> None:
        """`kind` is int8, int4, nf4 or empty. With `widen`, the experts are given in float32."""
        super().__init__()
        self._kind, self._widen = kind, widen
        self._transposed = {
            id(stack): module.is_transposed
            for module in model.modules()
            if hasattr(module, "is_transposed")  # transformers sets it on each module of stacked experts
            for stack in module.parameters(recurse=False)
            if stack.ndim == 3
        }
        if self._transposed:  # the other implementations do not take the experts one by one
            model.get_decoder().set_experts_implementation("eager")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.baddbmm and id(args[0]) in self._transposed:  # peft adds a LoRA to a whole stack
            args = (torch.stack([self._expert(args[0], index) for index in range(len(args[0]))]), *args[1:])
        elif func is Tensor.__getitem__ and id(args[0]) in self._transposed:
            return self._expert(*args)
        return func(*args, **(kwargs or {}))

    def _expert(self, stack: Tensor, index: Any) -> Tensor:
        weight = stack[index]
        if self._kind:
            transposed = self._transposed[id(stack)]
            weight = quantize(weight.T if transposed else weight, self._kind).dense()
            weight = weight.T if transposed else weight
        return weight.float() if self._widen else weight.to(stack.dtype)
