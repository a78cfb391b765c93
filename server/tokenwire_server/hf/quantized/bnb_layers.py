"""Quantized layers: loading them, keeping them exact on a CPU, and reading their weights."""

import logging
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]
from torch import Tensor
from transformers import BitsAndBytesConfig, FineGrainedFP8Config
from transformers.pytorch_utils import Conv1D

from tokenwire_server.api.errors import LoadError
from tokenwire_server.config.process import without_hub_kernels
from tokenwire_server.hf.quantized import packed_loading
from tokenwire_server.hf.quantized.packed_tensor import PackedTensor
from tokenwire_server.models.files import formats
from tokenwire_server.models.weights import gptq_awq, int4, mxfp4

UNPACKED_KIND = "compressed-tensors"  # transformers has no kernels for it, and holds its weights dense
FP8_KINDS = ("fp8", "mxfp8")
_TESTED_BITSANDBYTES = "0.51.0"
# Attributes of Linear4bit that have no public counterpart.
_PRIVATE_SETTINGS = {
    "compute_dtype": None,
    "compute_type_is_set": True,
    # That path computes in bfloat16, and repacks the weights in place so that they read back wrongly.
    "support_avx512bf16_for_cpu": False,
}


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes quietly and offline. Call it before anything else imports it, peft included."""
    # An 8-bit layer would warn of a cast on every call.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    # On a CPU with AVX-512 its import would download a kernel from the hub and run it.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with without_hub_kernels():
        import bitsandbytes
    return bitsandbytes


def saved_kind(model_config: Any) -> str:
    """A checkpoint's quantization: nf4, fp4, int8, int4, the name of another method, or empty."""
    settings = getattr(model_config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    return "int8" if settings.get("load_in_8bit") else str(settings.get("quant_method", ""))


def loaded_kind(model_config: Any, on_cpu: bool = True) -> str:
    """What a checkpoint's quantization is once it is loaded: int4 for the layouts that we read ourselves."""
    saved = saved_kind(model_config)
    if not saved or not gptq_awq.is_readable(model_config.to_dict()):
        return saved
    # On a GPU its own library, if that is installed, has kernels that were tuned there.
    return int4.KIND if on_cpu or saved == UNPACKED_KIND or formats.lacking_packages(saved) else saved


def load_options(quantize: str, model_config: Any, on_cpu: bool, keeps_fp8: bool) -> dict[str, Any]:
    """The arguments of `from_pretrained` for --quantize, or for the way the weights were saved."""
    saved = loaded_kind(model_config, on_cpu)
    if saved and quantize not in ("auto", saved):
        raise LoadError(f"--quantize {quantize} cannot apply to weights that were saved as {saved}")
    if saved == int4.KIND or (saved == mxfp4.KIND and model_config.model_type == "gpt_oss"):
        return packed_loading.load_options(model_config)
    if saved in FP8_KINDS and not keeps_fp8:
        return {"quantization_config": FineGrainedFP8Config(dequantize=True)}
    if not saved and quantize == "auto":
        return {}
    bitsandbytes()
    if saved:
        return {}
    if quantize == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return {"quantization_config": four_bits}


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
        if hook := getattr(layer, "_hf_hook", None):  # it moves tensors between GPUs
            add_hook_to_module(plain, hook)
        model.set_submodule(path, plain)


def unpack(model: Any) -> None:
    """Unpack compressed-tensors weights, which the first forward pass does. peft needs them before that."""
    if saved_kind(model.config) == UNPACKED_KIND:
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        with torch.no_grad():
            model(
                input_ids=token, **({"decoder_input_ids": token} if model.config.is_encoder_decoder else {})
            )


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
    if type(module) is torch.nn.Linear:
        return module.weight.shape[0], module.weight.shape[1]
    return (module.nf, module.weight.shape[0]) if type(module) is Conv1D else None


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix: weight[output, input] = value of its code x scales[output, input // block]"""

    codes: Tensor  # int8 [outputs, inputs]; or uint8 [outputs, inputs / 2], high nibble first
    scales: Tensor
    values: Tensor | None  # what the 16 nibbles stand for; an int8 code stands for itself

    def dense(self) -> Tensor:
        """The weights in float32."""
        values = self.codes
        if self.values is not None:
            values = self.values[torch.stack((values >> 4, values & 15), dim=-1).int()]
        blocks = values.view(*self.scales.shape, -1) * self.scales[..., None]
        return blocks.flatten(1)


def quantized_parts(module: Any) -> Quantized:
    """A bitsandbytes layer's codes and scales, row by row."""
    if _is_8bit(module):
        # A forward pass moves the scales from the weight to the module's state.
        scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        return Quantized(module.weight.data, scales.float()[:, None] / 127, None)
    return four_bit_parts(module.weight.data, module.weight.quant_state)


def four_bit_parts(packed: Tensor, state: Any) -> Quantized:
    outputs, inputs = state.shape
    # bitsandbytes' blocks run on across rows. Smaller ones with repeated scales do not.
    block = math.gcd(inputs, state.blocksize)
    scales = _block_scales(state).repeat_interleave(state.blocksize // block)[: outputs * inputs // block]
    return Quantized(packed.view(torch.uint8).view(outputs, -1), scales.view(outputs, -1), state.code.float())


def dense_weight(module: Any) -> Tensor:
    """Any linear layer's weights as float32 [outputs, inputs]. On the CPU, as a card may have no room."""
    weight: Tensor
    if hasattr(module, "read_repacked"):  # a kernel has shuffled the codes in place
        weight = module.read_repacked()
    elif _is_4bit(module):
        state = module.weight.quant_state
        weight = torch.ops.bitsandbytes.dequantize_4bit(
            module.weight.data,
            _block_scales(state),
            state.blocksize,
            state.quant_type,
            # Its CPU kernel misreads blocks that run across rows.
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


def _block_scales(state: Any) -> Tensor:
    scales: Tensor = state.absmax
    if state.nested:
        scales = bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
    return scales.float()
