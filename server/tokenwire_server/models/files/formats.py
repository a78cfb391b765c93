"""Names the weight formats that cannot be loaded, each with the way forward."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.weights import fp8
from tokenwire_server.models.weights.gptq_awq import is_readable

ADVICE = "serve the safetensors model that it was made from, with --quantize nf4 or int8 to save memory"
_BY_FILE = {
    "*.gguf": "GGUF",
    "*.onnx": "ONNX",
    "openvino_model.xml": "OpenVINO",
    "consolidated*": "consolidated (Mistral's or Meta's own)",
}
# What transformers imports to load the forms that we do not read. None is installed with the server.
_PACKAGES = {
    "gptq": ("optimum", "gptqmodel"),
    "awq": ("gptqmodel",),
    "compressed-tensors": ("compressed-tensors",),
}
_HUB_KERNEL_METHODS = ("eetq", "fbgemm_fp8", "metal", "nvfp4")


def of_file(path: Path) -> str | None:
    """The error for a file in a foreign format; None for any other."""
    for pattern, name in _BY_FILE.items():
        if path.match(pattern):
            return f"{str(path)!r} is in the {name} format, which tokenwire does not read; {ADVICE}"
    return None


def of_folder(folder: Path) -> str | None:
    """The error for the first file in it that has a foreign format."""
    return next(filter(None, map(of_file, sorted(folder.iterdir()))), None)


def hint_from_name(name: str) -> str:
    """The end of an error about a hub id, whose files are not listed."""
    return f"; tokenwire does not read GGUF, so {ADVICE}" if "gguf" in name.lower() else ""


def check_adapter(name: str, settings: dict[str, Any]) -> None:
    """Refuse an adapter_config.json that peft did not write."""
    if "peft_type" in settings:
        return
    if settings.keys() & {"lora_parameters", "fine_tune_type", "lora_layers"}:
        raise LoadError(
            f"{name!r} is an mlx-lm adapter, which tokenwire does not read; merge it with mlx_lm.fuse, "
            "dequantizing its base, and serve that model"
        )
    raise LoadError(f"the adapter {name!r} names no peft_type; save it with peft")


def check_quantization(name: str, config: dict[str, Any], folder: Path | None) -> None:
    """Refuse a config.json whose quantization transformers cannot load with the installed packages."""
    settings = config.get("quantization_config") or {}
    method = settings.get("quant_method")
    # Older versions of ModelOpt describe the format only in a file of their own.
    described_apart = not method and folder and (folder / "hf_quant_config.json").exists()
    if described_apart or (str(method).startswith("modelopt") if method else "quant_algo" in settings):
        raise LoadError(
            f"{name!r} is quantized in ModelOpt's format, which tokenwire does not read; {ADVICE}"
        )
    if not method and isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        raise LoadError(f"{name!r} is quantized in the MLX format, which tokenwire does not read; {ADVICE}")
    if not (is_readable(config) or fp8.scheme_of(settings)) and (lacking := lacking_packages(str(method))):
        raise LoadError(
            f"{name!r} is quantized with {method}, which needs `pip install {' '.join(lacking)}` for all but "
            f"FP8, and plain 4-bit weights of a model without experts; or {ADVICE}"
        )


def check_hub_kernels(name: str, method: str, trust_remote_code: bool) -> None:
    if method in _HUB_KERNEL_METHODS and not trust_remote_code:
        raise LoadError(
            f"{name!r} is quantized with {method}, whose kernels transformers fetches from the hub and runs; "
            f"give --trust-remote-code, or {ADVICE}"
        )


def lacking_packages(method: str) -> list[str]:
    """What must be installed for transformers to load this `quant_method`."""
    return [package for package in _PACKAGES.get(method, ()) if not find_spec(package.replace("-", "_"))]
