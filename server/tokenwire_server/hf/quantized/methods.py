"""Which quantization a checkpoint has, and how transformers is told to load or to make one."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, FineGrainedFP8Config
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tokenwire_server.hf.quantized import packed_loading
from tokenwire_server.models import families
from tokenwire_server.models.files import formats
from tokenwire_server.models.weights import fp8, gptq_awq, int4, mxfp4
from tokenwire_server.models.weights.bnb import bitsandbytes

UNPACKED_KIND = "compressed-tensors"  # transformers has no kernels for it, and holds its weights dense
OTHER_FP8_KIND = "an FP8 variant"  # one that we do not read. transformers dequantizes it, or fetches kernels


def saved_kind(model_config: Any) -> str:
    """A checkpoint's quantization: nf4, fp4, int8, int4, the name of another method, or empty."""
    settings = getattr(model_config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    return "int8" if settings.get("load_in_8bit") else str(settings.get("quant_method", ""))


def loaded_kind(model_config: Any, on_cpu: bool = True) -> str:
    """What a checkpoint's quantization is once it is loaded: int4 or fp8 for the formats that we read."""
    saved = saved_kind(model_config)
    if saved and fp8.scheme_of(model_config.quantization_config) and families.family_of(model_config):
        return fp8.KIND
    if saved in (fp8.KIND, "mxfp8"):
        return OTHER_FP8_KIND
    if not saved or not gptq_awq.is_readable(model_config.to_dict()):
        return saved
    # On a GPU its own library, if that is installed, has kernels that were tuned there.
    return int4.KIND if on_cpu or saved == UNPACKED_KIND or formats.lacking_packages(saved) else saved


def load_options(quantize: str, model_config: Any, on_cpu: bool) -> dict[str, Any]:
    """The arguments of `from_pretrained` for --quantize, or for the way the weights were saved."""
    saved = loaded_kind(model_config, on_cpu)
    if saved in (int4.KIND, fp8.KIND) or (saved == mxfp4.KIND and model_config.model_type == "gpt_oss"):
        return packed_loading.load_options(model_config)
    if saved == OTHER_FP8_KIND:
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


def unpack(model: Any) -> None:
    """Unpack compressed-tensors weights, which the first forward pass does. peft needs them before that."""
    if saved_kind(model.config) == UNPACKED_KIND:
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        with torch.no_grad():
            model(
                input_ids=token, **({"decoder_input_ids": token} if model.config.is_encoder_decoder else {})
            )


def quantizable_layers(model: Any) -> dict[str, Any]:
    """The linear layers that transformers would give to bitsandbytes, by path."""
    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    return {
        path: module
        for path, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and should_convert_module(path, kept)
    }
