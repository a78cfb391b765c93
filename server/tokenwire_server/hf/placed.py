"""The devices and the dtype of a transformers model."""

from typing import Any

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.hf.mapped_weights import unmap_weights
from tokenwire_server.hf.quantized import bnb_layers, packed_tensor


def settle(model: Any, dtype: torch.dtype) -> None:
    """Make a model fit to serve: in that dtype, with no packed weights, and off its files."""
    convert(model, dtype)
    packed_tensor.dequantize(model)
    unmap_weights(model)


def convert(model: Any, dtype: torch.dtype) -> None:
    """Cast the parameters that have the model's dtype. A quantized model refuses `model.to(dtype)`."""
    current = model.dtype
    for tensor in model.parameters():
        # 4-bit codes can be stored under a floating type.
        if tensor.dtype == current != dtype and not hasattr(tensor, "quant_state"):
            tensor.data = tensor.data.to(dtype)
    bnb_layers.compute_in_model_dtype(model)


def check_not_offloaded(model: Any) -> None:
    """Refuse weights that are offloaded to the CPU or disk, which is slow and not thread-safe."""
    places = set(map(str, (getattr(model, "hf_device_map", None) or {}).values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        advice = "" if getattr(model.config, "quantization_config", None) else memory_advice(model)
        raise StartupError(f"the model does not fit in GPU memory; try --device cpu{advice}")


def memory_advice(model: Any) -> str:
    """The end of an error about GPU memory: what `--quantize nf4` would do for an unquantized model."""
    halving = ", or --dtype bfloat16" if model.dtype == torch.float32 else ""
    # bitsandbytes quantizes linear layers, and transformers holds a layer's experts in one tensor instead.
    stacked = sum(p.numel() for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name)
    if 2 * stacked > sum(parameter.numel() for parameter in model.parameters()):
        return f"{halving}. --quantize nf4 would save little, as it leaves experts in 16 bits on a GPU"
    return f"{halving}, or --quantize nf4"


def devices_of(model: Any) -> frozenset[torch.device]:
    return frozenset(parameter.device for parameter in model.parameters())
