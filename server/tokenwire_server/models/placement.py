"""Chooses the devices and the dtype that a model is loaded with."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.models import gpu

log = logging.getLogger(__name__)

# Of a card's free memory. Weights within the first always stay on it, and others if their KV cache also fits.
_SMALL_WEIGHTS, _WEIGHTS_AND_CACHE = 0.7, 0.92
_USUAL_CACHE_TOKENS = 32768
_DEVICE_FILES = Path("/dev")
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def device_map(device: str) -> str:
    """The `device_map` for `from_pretrained`; "auto" spreads the layers over several GPUs."""
    if device == "cpu":
        return device
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    problem = "" if gpus else _why_no_gpu()
    if device == "auto":
        if problem:
            log.warning("serving on the CPU, since %s. --device cuda would refuse to start instead", problem)
        return "auto" if gpus > 1 else "cuda:0" if gpus else "cpu"
    if device == "mps" and not torch.backends.mps.is_available():
        raise StartupError("--device mps: torch finds no MPS device")
    if device.startswith("cuda") and (torch.device(device).index or 0) >= gpus:
        raise StartupError(
            f"--device {device}: torch finds {gpus} CUDA devices" + f"; {problem}" * bool(problem)
        )
    return device


def _why_no_gpu() -> str:
    """Why torch cannot use a GPU that is there. Empty if there is none, or if it was hidden on purpose."""
    # torch counts cards through the driver's library, and so finds none where that cannot be loaded.
    counted = torch.cuda.device_count()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not counted and (hidden or not any(_DEVICE_FILES.glob("nvidia[0-9]*"))):
        return ""
    problem = "there is a GPU, but torch cannot use it"
    if not (cuda := torch.version.cuda):
        return f"{problem}: this build of torch has no CUDA"
    least = _LEAST_DRIVERS.get(cuda.partition(".")[0])
    driver = f"NVIDIA driver {least} or newer" if least else "a matching NVIDIA driver"
    return f"{problem}: its CUDA {cuda} needs {driver}, found by ldconfig or on LD_LIBRARY_PATH"


def has_fp8(devices: str) -> bool:
    """Whether each card of a `device_map` has FP8 tensor cores."""
    if devices in ("cpu", "mps"):
        return False
    names = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if devices == "auto" else [devices]
    return all(torch.cuda.get_device_capability(torch.device(name)) >= (8, 9) for name in names)


def fits_one_gpu(weight_bytes: float | None, cache_bytes: float) -> bool:
    """Whether one GPU has room. Layers on several run in turn, no faster, and rule out CUDA graphs."""
    if not weight_bytes:
        return False
    free = gpu.free_bytes(torch.device("cuda:0"))
    return weight_bytes <= max(_SMALL_WEIGHTS * free, _WEIGHTS_AND_CACHE * free - cache_bytes)


def cache_bytes(model_config: Any, dtype: torch.dtype | str, tokens: int | None) -> float:
    """A KV cache's size by the config, as if every layer saw the whole context. Infinite if unknown."""
    text = model_config.get_text_config(decoder=True)
    try:
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        width = int(getattr(text, "num_key_value_heads", None) or text.num_attention_heads) * int(head_size)
        values = 2 * int(text.num_hidden_layers) * width * (tokens or _USUAL_CACHE_TOKENS)
    except Exception:  # as where these sizes differ between layers
        log.debug("cannot size the KV cache", exc_info=True)
        return math.inf
    return values * value_bytes(model_config, dtype)


def value_bytes(model_config: Any, dtype: torch.dtype | str) -> int:
    """The size of a number in a model that is loaded with this `load_dtype`."""
    return dtype.itemsize if isinstance(dtype, torch.dtype) else getattr(model_config.dtype, "itemsize", 2)


def load_dtype(dtype: str, saved: torch.dtype | None, devices: str) -> torch.dtype | str:
    """The dtype to load with. "auto" is as saved, since rounding to a faster type changes answers."""
    if dtype != "auto":
        named: torch.dtype = getattr(torch, dtype)
        return named
    return torch.float32 if (saved, devices) == (torch.float16, "mps") else "auto"


def log_faster_dtype(model: Any, dtype: str) -> None:
    if dtype == "auto" and model.dtype == torch.float32 and gpu.is_gpu(model.device):
        faster = "bfloat16" if all(map(gpu.is_ampere_or_newer, devices_of(model))) else "float16"
        log.info(
            "computing in float32, as saved; --dtype %s is faster and smaller, but rounds answers", faster
        )


def avoid_float16(model: Any, dtype: str) -> None:
    """Widen float16 weights before torch computes with them on a CPU. The native runner does as it goes."""
    if dtype == "auto" and model.dtype == torch.float16 and not gpu.is_gpu(model.device):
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
        raise StartupError(f"the model does not fit in GPU memory; try --device cpu{nf4_advice(model)}")


def nf4_advice(model: Any) -> str:
    """The end of an error about GPU memory: what `--quantize nf4` would do for this model."""
    if getattr(model.config, "quantization_config", None):
        return ""
    halving = ", or --dtype bfloat16" if model.dtype == torch.float32 else ""
    # bitsandbytes quantizes linear layers, and transformers holds a layer's experts in one tensor instead.
    stacked = sum(p.numel() for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name)
    if 2 * stacked > sum(parameter.numel() for parameter in model.parameters()):
        return f"{halving}. --quantize nf4 would save little, as it leaves experts in 16 bits on a GPU"
    return f"{halving}, or --quantize nf4"


def devices_of(model: Any) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


def device_names(model: Any) -> str:
    return ",".join(sorted(map(str, devices_of(model))))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
