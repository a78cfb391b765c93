"""bitsandbytes' layers in a transformers model: keeping them exact, and reading a layer's weights."""

from typing import Any

import torch
from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tokenwire_server.api.errors import LoadError
from tokenwire_server.hf.quantized.packed_tensor import PackedTensor
from tokenwire_server.hf.vision.onednn import OneDnnLinear
from tokenwire_server.models.weights.bnb import (
    Quantized,
    bitsandbytes,
    block_scales,
    from_four_bit,
    from_int8,
)

_TESTED_BITSANDBYTES = "0.51.0"
# Attributes of Linear4bit that have no public counterpart.
_PRIVATE_SETTINGS = {
    "compute_dtype": None,
    "compute_type_is_set": True,
    # The AVX-512 path computes in bfloat16, and repacks the weights so that they read back wrongly.
    "support_avx512bf16_for_cpu": False,
}


def restore_skipped_layers(model: Any) -> None:
    """Make plain layers of those that bitsandbytes' checkpoint holds without scales.

    transformers goes by `llm_int8_skip_modules`, which misses a layer that has been renamed since.
    """
    for path, layer in list(model.named_modules()):
        if not is_quantized(layer) or type(layer.weight) is not torch.nn.Parameter:
            continue
        is_conv = layer.source_cls is Conv1D
        outputs, inputs = layer.out_features, layer.in_features
        with torch.device("meta"):
            plain = Conv1D(outputs, inputs) if is_conv else torch.nn.Linear(inputs, outputs)
        if not layer.weight.is_floating_point() or layer.weight.shape != plain.weight.shape:
            raise LoadError(f"{path} is saved as quantized codes, without their scales")
        plain.weight, plain.bias = layer.weight, layer.bias
        if hook := getattr(layer, "_hf_hook", None):  # accelerate's hook moves tensors between GPUs
            add_hook_to_module(plain, hook)
        model.set_submodule(path, plain)


def compute_in_model_dtype(model: Any) -> None:
    """Make 4-bit layers compute in --dtype, and not in the type that the checkpoint records."""
    for module in filter(_is_4bit, model.modules()):
        for name, value in _PRIVATE_SETTINGS.items():
            if not hasattr(module, name):  # setting it would succeed, and do nothing
                raise LoadError(
                    f"bitsandbytes {bitsandbytes().__version__} has no Linear4bit.{name}, without which "
                    f"its answers may be wrong; install bitsandbytes=={_TESTED_BITSANDBYTES}"
                )
            setattr(module, name, value)


def keep_8_bit_scales(model: Any) -> None:
    """Let peft run a DoRA on 8-bit layers on a CPU.

    There it copies the weight in each pass, without the scales that the layer's first pass took from it.
    The layer would take the copy's for new ones.
    """

    def restore(layer: Any, inputs: Any) -> None:
        if layer.weight.CB is not None and layer.weight.SCB is None:
            layer.weight.SCB = layer.state.SCB

    for layer in filter(_is_8bit, model.modules()):
        layer.register_forward_pre_hook(restore)


def _is_4bit(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit" and type(module).__module__.startswith("bitsandbytes.")


def _is_8bit(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Linear8bitLt" and type(module).__module__.startswith("bitsandbytes.")


def is_quantized(module: torch.nn.Module) -> bool:
    return _is_4bit(module) or _is_8bit(module)


def linear_shape(module: Any) -> tuple[int, int] | None:
    """A linear layer's (outputs, inputs); None for another module, or if its weights cannot be read."""
    if is_quantized(module):
        return module.out_features, module.in_features
    if type(module) is torch.nn.Linear or isinstance(module, OneDnnLinear):
        return module.weight.shape[0], module.weight.shape[1]
    return (module.nf, module.weight.shape[0]) if type(module) is Conv1D else None


def quantized_parts(module: Any) -> Quantized:
    """A bitsandbytes layer's codes and scales, row by row."""
    if _is_8bit(module):
        # A forward pass moves the scales from the weight to the module's state.
        scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        return from_int8(module.weight.data, scales)
    return from_four_bit(module.weight.data, module.weight.quant_state)


def dense_weight(module: Any) -> Tensor:
    """Any linear layer's weights as float32 [outputs, inputs]. On the CPU, as a card may have no room."""
    weight: Tensor
    if _is_4bit(module):
        state = module.weight.quant_state
        weight = torch.ops.bitsandbytes.dequantize_4bit(
            module.weight.data,
            block_scales(state),
            state.blocksize,
            state.quant_type,
            # bitsandbytes' CPU kernel misreads blocks that run across rows.
            (1, state.shape.numel()) if module.in_features % state.blocksize else state.shape,
            torch.float32,
        ).view(state.shape)
    elif _is_8bit(module):
        weight = quantized_parts(module).dense()
    elif isinstance(module.weight, PackedTensor):
        weight = module.weight.packed.dense()
    else:
        weight = module.weight.T if type(module) is Conv1D else module.weight
    return weight.cpu().float()
