"""A quantizer for transformers that loads a checkpoint's codes and scales as PackedTensors.

transformers' own need further packages, download kernels from the hub, or dequantize all weights.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tokenwire_server.hf.quantized.packed_tensor import Int4Weight, Mxfp4Stack
from tokenwire_server.models.weights import dense, gptq_awq, int4, mxfp4

_METHOD = "tokenwire"  # transformers lets no quantizer replace one of its own
_Reader = Callable[[dict[str, Tensor], Any, str], Tensor]


def load_options(model_config: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` for gpt-oss's MXFP4, or for a format of gptq_awq."""
    ours = copy.deepcopy(model_config)
    ours.quantization_config = {"quant_method": _METHOD, "saved": model_config.quantization_config}
    return {"config": ours}


def _read_stack(saved: dict[str, Tensor], model: Any, path: str) -> Tensor:
    blocks, scales = (saved[f"{path.rpartition('.')[2]}_{part}"] for part in ("blocks", "scales"))
    wanted = model.get_parameter(path)
    return Mxfp4Stack(mxfp4.read_stack(blocks, scales, wanted.shape), wanted.dtype).as_parameter()


def _read_weight(settings: dict[str, Any], saved: dict[str, Tensor], model: Any, path: str) -> Tensor:
    module = model.get_submodule(path.removesuffix(".weight"))
    transposed = type(module) is Conv1D and settings["quant_method"] != "compressed-tensors"
    weight = gptq_awq.read_weight(settings, saved, module.weight.shape[:: -1 if transposed else 1])
    is_layer = type(module) is torch.nn.Linear and module is not model.get_output_embeddings()
    if is_layer and isinstance(weight, int4.Int4):
        return Int4Weight(weight, module.weight.dtype).as_parameter()
    floats = dense(weight, module.weight.dtype)
    return (floats.T if transposed else floats).contiguous()


class _ToWeight(ConversionOps):
    """Makes one parameter of the tensors that were saved for it."""

    def __init__(self, read: _Reader, note_fault: Callable[[str], None]) -> None:
        self._read, self._note_fault = read, note_fault
        self.hf_quantizer = True  # transformers then leaves the scales in their saved type

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, list[Tensor]], model: Any, full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        saved = {name.strip(r"\.$"): tensor for name, (tensor,) in input_dict.items()}
        try:
            return {full_layer_name: self._read(saved, model, full_layer_name)}
        except KeyError as error:
            self._note_fault(f"{full_layer_name} lacks its {error.args[0]}")
        except Exception as error:  # transformers would report it without its cause
            self._note_fault(f"cannot read {full_layer_name}: {error}")
        return {full_layer_name: torch.empty_like(model.get_parameter(full_layer_name), device="cpu")}


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, saved: dict[str, Any], **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.saved = saved
        self.dequantize = True  # transformers then treats the model as one of floats


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _Config
    is_trainable = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._faults: list[str] = []

    def is_serializable(self) -> bool:
        return False

    def get_weight_conversions(self) -> list[WeightConverter]:
        settings = self.quantization_config.saved
        if settings["quant_method"] == mxfp4.KIND:
            to_stack = _ToWeight(_read_stack, self._faults.append)
            return [WeightConverter([f"{n}_blocks", f"{n}_scales"], n, [to_stack]) for n in mxfp4.STACKS]
        names = [rf"\.{name}$" for name in gptq_awq.TENSORS[settings["quant_method"]]]
        to_weight = _ToWeight(partial(_read_weight, settings), self._faults.append)
        return [WeightConverter(names, ".weight", [to_weight])]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._faults:
            raise ValueError(self._faults[0])
        is_mxfp4 = self.quantization_config.saved["quant_method"] == mxfp4.KIND
        model.config.quantization_config = {"quant_method": mxfp4.KIND if is_mxfp4 else int4.KIND}
        return model
