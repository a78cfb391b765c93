"""Loads gpt-oss's MXFP4 experts as they are saved, and dequantizes them when torch is to compute with them.

transformers' own quantizer either dequantizes them all as it loads, or downloads kernels from the hub.
"""

import copy
import logging
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory
from tokenwire_server.models.mxfp4 import BLOCK, KIND, Mxfp4, Mxfp4Stack

log = logging.getLogger(__name__)

_METHOD = "tokenwire_mxfp4"  # transformers lets no quantizer replace one of its own
_STACKS = ("gate_up_proj", "down_proj")
_DEQUANTIZED = "the MXFP4 experts are dequantized, as only the native runner keeps them 4-bit"


def load_options(model_config: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` for an MXFP4 checkpoint."""
    if model_config.model_type != "gpt_oss":
        return {}
    ours = copy.deepcopy(model_config)
    ours.quantization_config = {"quant_method": _METHOD}
    return {"config": ours}


def dequantize(model: Any) -> None:
    """Make any MXFP4 stacks plain parameters. Otherwise torch would dequantize them again for each token."""
    places = [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(parameter, Mxfp4Stack)
    ]
    if not places:
        return
    needed = sum(getattr(*place).nbytes for place in places)
    if needed > (free := available_memory()):
        raise StartupError(
            f"{_DEQUANTIZED}; they need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory is "
            "free. Give it more, or try --runner native, which says why if it cannot run"
        )
    log.warning("%s; they take %.1f GiB", _DEQUANTIZED, needed / 2**30)
    for module, name in places:
        setattr(module, name, torch.nn.Parameter(getattr(module, name).dense(), requires_grad=False))


class _ToStack(ConversionOps):
    """Makes one parameter of a stack's saved `_blocks` and `_scales`."""

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, list[Tensor]], model: Any, full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        name = full_layer_name.rpartition(".")[2]
        (blocks,), (scales,) = (input_dict[f"{name}_{part}"] for part in ("blocks", "scales"))
        if {blocks.dtype, scales.dtype} != {torch.uint8} or blocks.shape != (*scales.shape, BLOCK // 2):
            raise ValueError(f"the blocks and scales of {full_layer_name} are not in the MXFP4 layout")
        stack = Mxfp4Stack(Mxfp4(blocks.flatten(-2), scales), model.get_parameter(full_layer_name).dtype)
        return {full_layer_name: stack if stack.device.type == "cpu" else stack.dense()}


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.dequantize = True  # so the model is not marked as quantized, and behaves as a float one


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def get_weight_conversions(self) -> list[WeightConverter]:
        return [WeightConverter([f"{name}_blocks", f"{name}_scales"], name, [_ToStack()]) for name in _STACKS]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        model.config.quantization_config = {"quant_method": KIND}
        if model.device.type != "cpu":
            log.warning(_DEQUANTIZED)
        return model
