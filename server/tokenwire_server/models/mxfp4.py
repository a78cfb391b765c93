"""MXFP4, the 4.25-bit format of gpt-oss's experts, and a tensor that keeps its values in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

KIND = "mxfp4"  # its `quant_method`
BLOCK = 32  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 1 / BLOCK

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)  # E2M1
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
# The two values of each byte as one word, so that a single look-up reads both.
_PAIRS = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1).view(torch.int32).flatten()
_aten = torch.ops.aten


@dataclass(frozen=True)
class Mxfp4:
    """weight[..., input] = value of its code x 2 ^ (scales[..., input // BLOCK] - 127)"""

    codes: Tensor  # uint8 [..., inputs / 2], low nibble first
    scales: Tensor  # uint8 [..., inputs / BLOCK]

    def __getitem__(self, index: int | slice | list[int]) -> "Mxfp4":
        return Mxfp4(self.codes[index], self.scales[index])

    def dense(self) -> Tensor:
        """The weights in bfloat16, which holds them exactly."""
        values = _PAIRS.to(self.codes.device).index_select(0, self.codes.flatten().int()).view(torch.bfloat16)
        scales = (self.scales.short() << 7).view(torch.bfloat16)  # its exponent has the same bias
        return values.view(*scales.shape, BLOCK).mul_(scales[..., None]).flatten(-2)


class Mxfp4Stack(Tensor):
    """A read-only float tensor of [experts, inputs, outputs] that is stored as MXFP4.

    transformers and peft take it for the dequantized parameter, so their code runs unchanged. Indexing it
    dequantizes one expert. Any other use dequantizes the stack, for that use alone.
    """

    packed: Mxfp4  # [experts, outputs, inputs], as it is saved
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, packed: Mxfp4, dtype: torch.dtype) -> "Mxfp4Stack":
        experts, outputs, blocks = packed.scales.shape
        shape, device = (experts, blocks * BLOCK, outputs), packed.codes.device
        stack = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        stack.packed = packed
        return stack

    def dense(self) -> Tensor:
        """The whole stack as a plain tensor."""
        stack = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for expert, weight in enumerate(stack):
            weight.copy_(self.packed[expert].dense().T)
        return stack

    def __deepcopy__(self, memo: Any) -> Tensor:
        """A plain parameter, as peft loads an adapter's `modules_to_save` into a copy."""
        return torch.nn.Parameter(self.dense(), requires_grad=False)

    @classmethod
    @torch.inference_mode(False)  # torch takes some results for views, and those cannot be inference tensors
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        stack, kwargs = args[0], kwargs or {}
        if isinstance(stack, cls):
            if func is _aten.select.int and args[1] == 0:
                return stack.packed[args[2]].dense().to(stack.dtype).T
            if func is _aten.detach.default or (
                func is _aten._to_copy.default and kwargs.keys() == {"dtype"}
            ):
                return cls(stack.packed, kwargs.get("dtype", stack.dtype))
            if func is _aten.set_.source_Tensor and args[1] is stack:  # as peft's LoRA on experts does
                return stack
            if func._schema.is_mutable:  # the change would go to a copy, and be lost
                raise TypeError(f"MXFP4 weights cannot be changed in place, as by {func}")
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)
