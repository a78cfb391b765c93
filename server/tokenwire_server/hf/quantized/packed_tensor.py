"""Weights that stay quantized while transformers and peft take them for plain tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from tokenwire_server.hf.mapped_weights import discard
from tokenwire_server.models.weights import check_room_to_dequantize, fp8, int4, mxfp4
from tokenwire_server.models.weights.calibration import NO_CALIBRATION, Calibration
from tokenwire_server.models.weights.quantize import Quantizer

_aten = torch.ops.aten


class PackedTensor(Tensor):
    """A read-only float tensor that is stored as codes and scales. Each use dequantizes it for that use."""

    packed: Any
    kind: str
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
        values: Tensor = self.packed.dense().to(self.dtype).contiguous()
        return values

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
                raise TypeError(f"quantized weights cannot be changed in place, as by {func}")
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)


class Int4Weight(PackedTensor):
    """A linear layer's [outputs, inputs] weights, stored as int4."""

    packed: int4.Int4
    kind, device_types = int4.KIND, ("cpu", "cuda")

    @staticmethod
    def shape_of(packed: int4.Int4) -> tuple[int, ...]:
        return len(packed.codes), 2 * packed.codes.shape[1]


class Nf4Weight(Int4Weight):
    """The nf4 that --quantize makes of FP8, which transformers cannot give to bitsandbytes."""

    kind = "nf4"


class Int8Weight(PackedTensor):
    """A linear layer's weights with the codes that bitsandbytes would give it, which is slow to import."""

    kind, device_types = "int8", ("cpu", "cuda")

    @staticmethod
    def shape_of(packed: Any) -> tuple[int, ...]:
        return tuple(packed.codes.shape)


class Fp8Weight(Int8Weight):
    """A linear layer's weights, or a stack of [experts, outputs, inputs], stored as FP8."""

    packed: fp8.Fp8
    kind = fp8.KIND

    def dense(self) -> Tensor:
        if self.ndim == 3:  # one expert at a time, which bounds the temporaries
            return torch.stack([self.dense_at(expert) for expert in range(len(self))])
        return super().dense()

    def dense_at(self, index: int) -> Tensor:
        return self.packed[index].dense().to(self.dtype)


class Mxfp4Stack(PackedTensor):
    """A tensor of [experts, inputs, outputs] that is stored as MXFP4. Indexing it dequantizes one expert."""

    packed: mxfp4.Mxfp4  # [experts, outputs, inputs], as it is saved
    kind = mxfp4.KIND

    @staticmethod
    def shape_of(packed: mxfp4.Mxfp4) -> tuple[int, ...]:
        experts, outputs, blocks = packed.scales.shape
        return experts, blocks * mxfp4.BLOCK, outputs

    def dense_at(self, index: int) -> Tensor:
        return self.packed[index].dense().to(self.dtype).T


def quantize_layers(
    model: Any,
    layers: Mapping[str, Any],
    kind: str,
    quantizer: Quantizer,
    calibration: Calibration = NO_CALIBRATION,
) -> None:
    """Make that kind of those linear layers, which hold floats or FP8."""
    holders = {each.kind: each for each in (Int4Weight, Nf4Weight, Int8Weight, Fp8Weight)}
    uses = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for path, module in layers.items():
        floats = module.weight.dense() if isinstance(module.weight, PackedTensor) else module.weight.data
        if type(module) is Conv1D:  # no fast path reads one
            module.weight.data = quantizer(floats.T, kind, None).dense().T.to(floats.dtype).contiguous()
            continue
        own = calibration.kind_at(path, kind)
        packed = quantizer(floats, own, calibration.importance_at(path))
        module.weight = holders[own](packed, floats.dtype).as_parameter()
        if floats.is_cpu and uses[floats.data_ptr()] == 1:
            discard(floats)
    model.config.quantization_config = {"quant_method": kind}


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
    check_room_to_dequantize(sum(getattr(*place).nbytes for place in places), getattr(*places[0]).is_cpu)
    for module, name in places:
        setattr(module, name, torch.nn.Parameter(getattr(module, name).dense(), requires_grad=False))
