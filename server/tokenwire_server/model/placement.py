"""Which device and number type a model is loaded with."""

from typing import Any

import torch

from tokenwire_server.errors import StartupError


def device_map(device: str) -> str:
    """The `device_map` for `from_pretrained`; "auto" spreads the layers over several GPUs."""
    gpus = torch.cuda.device_count()
    if device == "auto":
        return "auto" if gpus > 1 else "cuda:0" if gpus else "cpu"
    if device == "mps" and not torch.backends.mps.is_available():
        raise StartupError("--device mps: torch finds no MPS device")
    if device.startswith("cuda") and (torch.device(device).index or 0) >= gpus:
        raise StartupError(f"--device {device}: torch finds {gpus} CUDA devices")
    return device


def load_dtype(dtype: str, saved: torch.dtype | None, devices: str) -> torch.dtype | str:
    """Weights stay as saved, except that float16 arithmetic, which overflows, is never picked."""
    if dtype != "auto":
        named: torch.dtype = getattr(torch, dtype)
        return named
    if saved != torch.float16 or devices == "cpu":  # on a CPU, see `avoid_float16`
        return "auto"
    return torch.bfloat16 if devices != "mps" and torch.cuda.is_bf16_supported(False) else torch.float32


def avoid_float16(model: Any, dtype: str) -> None:
    """Widen float16 weights before torch computes with them. The native runner widens them as it goes."""
    if dtype == "auto" and model.dtype == torch.float16:
        model.float()


def devices_of(model: Any) -> list[str]:
    return sorted({str(parameter.device) for parameter in model.parameters()})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
