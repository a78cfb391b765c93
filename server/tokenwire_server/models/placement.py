"""Chooses the devices and the dtype that a model is loaded with."""

import logging
from typing import Any

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.models import gpu

log = logging.getLogger(__name__)

# A model that takes more of a card than this leaves too little for its KV cache.
_MOST_OF_ONE_GPU = 0.7


def device_map(device: str) -> str:
    """The `device_map` for `from_pretrained`; "auto" spreads the layers over several GPUs."""
    gpus = torch.cuda.device_count()
    if gpus and device != "cpu" and not torch.cuda.is_available():
        log.warning("there is a GPU, but this build of torch cannot use it; its driver may be too old")
        gpus = 0
    if device == "auto":
        return "auto" if gpus > 1 else "cuda:0" if gpus else "cpu"
    if device == "mps" and not torch.backends.mps.is_available():
        raise StartupError("--device mps: torch finds no MPS device")
    if device.startswith("cuda") and (torch.device(device).index or 0) >= gpus:
        raise StartupError(f"--device {device}: torch finds {gpus} CUDA devices")
    return device


def fits_one_gpu(weight_bytes: float | None) -> bool:
    """Whether one GPU has room. Layers on several run in turn, no faster, and rule out CUDA graphs."""
    return bool(weight_bytes and weight_bytes <= _MOST_OF_ONE_GPU * gpu.free_bytes(torch.device("cuda:0")))


def load_dtype(dtype: str, saved: torch.dtype | None, devices: str) -> torch.dtype | str:
    """The dtype to load with. "auto" is bfloat16 on a GPU that has it, and elsewhere as saved.

    float16 arithmetic overflows, so "auto" never computes in it.
    """
    if dtype != "auto":
        named: torch.dtype = getattr(torch, dtype)
        return named
    if devices not in ("cpu", "mps") and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    # On a CPU, see `avoid_float16`.
    return torch.float32 if saved == torch.float16 and devices != "cpu" else "auto"


def avoid_float16(model: Any, dtype: str) -> None:
    """Widen float16 weights before torch computes with them. The native runner widens them as it goes."""
    if dtype == "auto" and model.dtype == torch.float16:
        convert(model, torch.float32)


def convert(model: Any, dtype: torch.dtype) -> None:
    """Cast the parameters that have the model's dtype. A quantized model refuses `model.to(dtype)`."""
    current = model.dtype
    for tensor in model.parameters():
        # 4-bit codes can be stored under a floating type.
        if tensor.dtype == current != dtype and not hasattr(tensor, "quant_state"):
            tensor.data = tensor.data.to(dtype)


def check_not_offloaded(model: Any) -> None:
    """Refuse weights that are offloaded to the CPU or disk, which is slow and not thread-safe."""
    places = set(map(str, (getattr(model, "hf_device_map", None) or {}).values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise StartupError("the model does not fit in GPU memory; try --quantize nf4 or --device cpu")


def devices_of(model: Any) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


def device_names(model: Any) -> str:
    return ",".join(sorted(map(str, devices_of(model))))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
