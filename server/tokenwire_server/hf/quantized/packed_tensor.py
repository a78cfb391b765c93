"""Weights that stay quantized while transformers and peft take them for plain tensors."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory

log = logging.getLogger(__name__)

DEQUANTIZED = "the 4-bit weights are dequantized, as no kernel in use can read them in this format"
_aten = torch.ops.aten


class PackedTensor(Tensor):
    """A read-only float tensor that is stored as codes and scales. Each use dequantizes it for that use."""

    packed: Any
    device_types: tuple[str, ...] = ("cpu",)  # where a runner has kernels for it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, packed: Any, dtype: torch.dtype) -> Self:
        tensor = Tensor._make_wrapper_subclass(
            cls, cls.shape_of(packed), dtype=dtype, device=packed.codes.device
        )
        tensor.packed = packed
        return tensor

    @staticmethod
    def shape_of(packed: Any) -> tuple[int, ...]:
        raise NotImplementedError

    def dense(self) -> Tensor:
        """Its values as a plain tensor."""
        raise NotImplementedError

    def dense_at(self, index: int) -> Tensor:
        return self.dense()[index]

    def as_parameter(self) -> torch.nn.Parameter:
        """For a module. Where no kernel reads the codes, it is dequantized at once."""
        kept = self.device.type in self.device_types
        return torch.nn.Parameter(self if kept else self.dense(), requires_grad=False)

    def __deepcopy__(self, memo: Any) -> Tensor:
        """A plain parameter, as peft loads an adapter's `modules_to_save` into a copy."""
        return torch.nn.Parameter(self.dense(), requires_grad=False)

    @classmethod
    @torch.inference_mode(False)  # torch takes some results for views, and those cannot be inference tensors
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if func is _aten.select.int and args[1] == 0:
                return first.dense_at(args[2])
            if func is _aten.detach.default or (
                func is _aten._to_copy.default and kwargs.keys() == {"dtype"}
            ):
                return cls(first.packed, kwargs.get("dtype", first.dtype))
            if func is _aten.set_.source_Tensor and args[1] is first:  # as peft's LoRA on experts does
                return first
            if func._schema.is_mutable:  # the change would go to a copy, and be lost
                raise TypeError(f"4-bit weights cannot be changed in place, as by {func}")
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)


def dequantize(model: Any) -> None:
    """Make any packed weights plain parameters. Otherwise torch would dequantize them for each token."""
    places = [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(parameter, PackedTensor)
    ]
    if not places:
        return
    needed = sum(getattr(*place).nbytes for place in places)
    # A card that lacks the room raises an error, where the kernel would kill the process.
    if getattr(*places[0]).is_cpu and needed > (free := available_memory()):
        raise StartupError(
            f"{DEQUANTIZED}; they need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory is "
            "free. Give it more, or try --runner native, which says why if it cannot run"
        )
    log.warning("%s; they take %.1f GiB", DEQUANTIZED, needed / 2**30)
    for module, name in places:
        setattr(module, name, torch.nn.Parameter(getattr(module, name).dense(), requires_grad=False))
