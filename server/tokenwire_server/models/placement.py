"""Chooses the devices and the dtype that a model is loaded with."""

import logging
import math
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.models import gpu

log = logging.getLogger(__name__)

# Fractions of a card's free memory: one for the weights alone, and one for the weights and a KV cache.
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
        cause = f"; {problem}" if problem else ""
        raise StartupError(f"--device {device}: torch finds {gpus} CUDA devices{cause}")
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


def rank_devices(first: torch.device, ranks: int) -> list[torch.device]:
    """A card for each rank, from `first` on. Ranks on a CPU share it."""
    if first.type == "cpu":
        return [first] * ranks
    start, cards = first.index or 0, torch.cuda.device_count() if first.type == "cuda" else 0
    if start + ranks > cards:
        raise StartupError(f"it needs {ranks} cards from {first} on, and torch finds {cards} CUDA devices")
    return [torch.device("cuda", start + rank) for rank in range(ranks)]


def has_fp8(devices: str) -> bool:
    """Whether each card of a `device_map` has FP8 tensor cores."""
    names = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if devices == "auto" else [devices]
    return all(gpu.has_fp8(torch.device(name)) for name in names)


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


def computing_dtype(flag: str, saved: torch.dtype, devices: Iterable[torch.device]) -> torch.dtype:
    """What torch computes in. It is slow in float16 on a CPU, where the native runner widens as it goes."""
    widens = flag == "auto" and saved == torch.float16 and not any(map(gpu.is_gpu, devices))
    return torch.float32 if widens else saved


def log_faster_dtype(flag: str, saved: torch.dtype, devices: Collection[torch.device]) -> None:
    if flag == "auto" and saved == torch.float32 and any(map(gpu.is_gpu, devices)):
        faster = "bfloat16" if all(map(gpu.is_ampere_or_newer, devices)) else "float16"
        log.info(
            "computing in float32, as saved; --dtype %s is faster and smaller, but rounds answers", faster
        )


def device_names(devices: Iterable[torch.device]) -> str:
    return ",".join(sorted(map(str, devices)))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
