"""A quantizer for transformers that loads a checkpoint's codes and scales as PackedTensors.

transformers' own need further packages, download kernels from the hub, or dequantize all weights.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, MergeModulelist, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tokenwire_server.hf.quantized.packed_tensor import Fp8Weight, Int4Weight, Mxfp4Stack
from tokenwire_server.models.weights import dense, fp8, gptq_awq, int4, mxfp4

_METHOD = "tokenwire"  # transformers lets no quantizer replace one of its own
# The tensors of each source pattern: one, or one for each expert.
_Saved = dict[str, list[Tensor]]
_Reader = Callable[[_Saved, Any, str], Tensor]


def load_options(model_config: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` for FP8, gpt-oss's MXFP4 or a format of gptq_awq."""
    ours = copy.deepcopy(model_config)
    ours.quantization_config = {"quant_method": _METHOD, "saved": model_config.quantization_config}
    return {"config": ours}


def _read_stack(saved: _Saved, model: Any, path: str) -> Tensor:
    blocks, scales = (saved[f"{path.rpartition('.')[2]}_{part}"][0] for part in ("blocks", "scales"))
    wanted = model.get_parameter(path)
    return Mxfp4Stack(mxfp4.read_stack(blocks, scales, wanted.shape), wanted.dtype).as_parameter()


def _read_weight(settings: dict[str, Any], saved: _Saved, model: Any, path: str) -> Tensor:
    module = model.get_submodule(path.removesuffix(".weight"))
    transposed = type(module) is Conv1D and settings["quant_method"] != "compressed-tensors"
    parts = {name: tensor for name, (tensor,) in saved.items()}
    weight = gptq_awq.read_weight(settings, parts, module.weight.shape[:: -1 if transposed else 1])
    if _is_layer(model, module) and isinstance(weight, int4.Int4):
        return Int4Weight(weight, module.weight.dtype).as_parameter()
    floats = dense(weight, module.weight.dtype)
    return (floats.T if transposed else floats).contiguous()


def _is_layer(model: Any, module: Any) -> bool:
    return type(module) is torch.nn.Linear and module is not model.get_output_embeddings()


def _has_codes(saved: _Saved) -> bool:
    has_scales = any(name.endswith(fp8.SCALE_NAMES) for name in saved)
    return has_scales or any(tensors[0].itemsize == 1 for tensors in saved.values())


def _read_fp8(scheme: fp8.Scheme, saved: _Saved, model: Any, path: str) -> Tensor:
    """Every `weight` passes through here, since only its tensors tell whether it is quantized."""
    module = model.get_submodule(path.removesuffix(".weight"))
    if not _has_codes(saved):
        return saved["weight"][0].to(module.weight.dtype)
    weight = scheme.read({name: tensor for name, (tensor,) in saved.items()}, module.weight.shape)
    if _is_layer(model, module):
        return Fp8Weight(weight, module.weight.dtype).as_parameter()
    return dense(weight, module.weight.dtype)


def _read_fp8_stack(scheme: fp8.Scheme, stems: list[str], saved: _Saved, model: Any, path: str) -> Tensor:
    """`stems` are the patterns of an expert's linear modules, in the order of their outputs."""
    stack = model.get_parameter(path)
    experts, outputs, inputs = stack.shape
    if any(len(tensors) != experts for tensors in saved.values()):
        raise ValueError(f"not all of its {experts} experts have the same tensors")
    matrices = [
        {name: saved[stem + name][expert] for name in fp8.TENSORS if stem + name in saved}
        for expert in range(experts)
        for stem in stems
    ]
    if not _has_codes(saved):
        return torch.cat([matrix["weight"] for matrix in matrices]).view(stack.shape).to(stack.dtype)
    parts = [scheme.read(matrix, (outputs // len(stems), inputs)) for matrix in matrices]
    return Fp8Weight(fp8.stacked(parts, stack.shape), stack.dtype).as_parameter()


class _ToWeight(ConversionOps):
    """Makes one parameter of the tensors that were saved for it."""

    def __init__(self, read: _Reader, note_fault: Callable[[str], None]) -> None:
        self._read, self._note_fault = read, note_fault
        self.hf_quantizer = True  # transformers then leaves the scales in their saved type

    def convert(  # type: ignore[override]
        self, input_dict: dict[str, list[Tensor]], model: Any, full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        saved = {name.strip(r"\.$"): tensors for name, tensors in input_dict.items()}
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
        self._fp8 = fp8.scheme_of(self.quantization_config.saved)

    def is_serializable(self) -> bool:
        return False

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Decides how the layers are spread over cards."""
        module = model.get_submodule(param_name.rpartition(".")[0])
        is_matrix = param.ndim == 2 and _is_layer(model, module)
        if self._fp8 and (is_matrix or (param.ndim == 3 and ".experts." in param_name)):
            return self._fp8.bytes_per_weight
        return param.element_size()

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        update: Any = super().update_weight_conversions  # its arguments differ between versions
        return update([*map(self._with_scales, weight_conversions)], *args, **kwargs)

    def _with_scales(self, converter: Any) -> Any:
        """Replace a converter that stacks the experts' weights with one that takes their scales too."""
        if not (self._fp8 and isinstance(getattr(converter, "operations", [None])[0], MergeModulelist)):
            return converter
        stems = [pattern.removesuffix("weight") for pattern in converter.source_patterns]
        names = [f"{stem}{name}$" for stem in stems for name in fp8.TENSORS]
        read = partial(_read_fp8_stack, self._fp8, [stem.lstrip(r"\.") for stem in stems])
        return WeightConverter(names, converter.target_patterns, [_ToWeight(read, self._faults.append)])

    def get_weight_conversions(self) -> list[WeightConverter]:
        settings = self.quantization_config.saved
        if self._fp8:
            to_weight = _ToWeight(partial(_read_fp8, self._fp8), self._faults.append)
            return [WeightConverter([rf"\.{name}$" for name in fp8.TENSORS], ".weight", [to_weight])]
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
        kind = fp8.KIND if self._fp8 else mxfp4.KIND if is_mxfp4 else int4.KIND
        model.config.quantization_config = {"quant_method": kind}
        return model
