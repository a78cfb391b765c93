"""Opens a checkpoint for our own reader. transformers then gives only its class's names and shapes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.hf.architecture import skeleton_of
from tokenwire_server.hf.bridge import Bridge
from tokenwire_server.hf.load_report import is_spare
from tokenwire_server.hf.lora.plain import read_plain
from tokenwire_server.hf.lora.renaming import fit_adapter
from tokenwire_server.hf.metadata import ModelMetadata, metadata_of
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.hf.quantized.methods import quantizable_layers
from tokenwire_server.hf.saved import LoadPlan, SavedModel
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.files.weight_files import weight_files
from tokenwire_server.models.lora.low_rank import Updates, base_layers
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import FLOAT_TYPES, Entry, Weight, Weights, bnb, dense
from tokenwire_server.models.weights.calibration import Calibration
from tokenwire_server.models.weights.reader import FORMATS, Outline, read_weights
from tokenwire_server.models.weights.safetensors import saved_tensors


@dataclass(frozen=True)
class DirectModel:
    spec: ModelSpec
    weights: Weights
    metadata: ModelMetadata
    updates: Updates | None
    skeleton: Any


def open_directly(saved: SavedModel) -> DirectModel:
    """Raises if the model or its files are not of a kind that the reader knows."""
    spec, weights, skeleton = read_directly(saved)
    plan, tree = saved.plan, ModuleTree.of(skeleton)
    adapter = saved.adapter and fit_adapter(saved.adapter, tree)
    updates = read_plain(adapter, base_layers(spec, weights)) if adapter else None
    skeleton.generation_config = _generation_config(saved.sources.weights)
    metadata = metadata_of(saved, skeleton, tree, adapter, plan.new_format or plan.saved_format)
    return DirectModel(spec, weights, metadata, updates, skeleton)


def read_directly(
    saved: SavedModel, calibration: Calibration | None = None
) -> tuple[ModelSpec, Weights, Any]:
    """The base's spec, weights and skeleton. Without a `calibration`, --quantize makes its own."""
    plan, paths = saved.plan, weight_files(saved.sources.weights)
    if cause := _why_not(saved, {path.suffix for path in paths}):
        raise UnsupportedError(cause)
    skeleton, tensors = plan.skeleton, saved_tensors(paths)
    if not (saved_dtype := saved.model_config.dtype):  # gpt-oss names none
        (saved_dtype,) = {tensor.dtype for tensor in tensors if tensor.dtype in FLOAT_TYPES}
        if plan.dtype == "auto":
            skeleton = skeleton_of(saved.loader, saved.model_config, saved_dtype)
    _keep_in_float32(skeleton)
    outline, tree = Bridge(skeleton), ModuleTree.of(skeleton)
    assert outline.head_path
    expected = Outline(
        outline.weights,
        outline.decoder_path,
        outline.head_path,
        partial(is_spare, tree=tree, config=skeleton.config.get_text_config(decoder=True)),
        plan.saved_format,
        getattr(saved.model_config, "quantization_config", None) or {},
        saved_dtype,
    )
    weights = read_weights(tensors, expected, torch.empty(0, device=plan.devices).device)
    if plan.new_format:
        calibration = calibration or saved.calibrator.run(lambda: (outline.spec, weights))
        return outline.spec, _quantized(plan, calibration, weights, quantizable_layers(skeleton)), skeleton
    return outline.spec, weights, skeleton


def _quantized(plan: LoadPlan, calibration: Calibration, weights: Weights, paths: Iterable[str]) -> Weights:
    """Weights whose layers at those paths are quantized as they are read."""
    dtype = weights.dtype

    def quantizing(entry: Entry, path: str) -> Entry:
        kind = calibration.kind_at(path, plan.new_format)

        def read() -> Weight:
            floats = dense(entry.read(), dtype)
            if (plan.saved_format, kind) == ("", "nf4"):  # transformers would make it, double-quantized
                return bnb.to_nf4(floats, double_quant=True)
            return plan.quantizer(floats, kind, calibration.importance_at(path))

        return replace(entry, read=read, read_part=None, format=kind)

    return weights.replaced({(entry := weights.entry(path)): quantizing(entry, path) for path in paths})


def _why_not(saved: SavedModel, suffixes: set[str]) -> str | None:
    plan, model_config = saved.plan, saved.model_config
    if suffixes != {".safetensors"} or plan.saved_format not in FORMATS:
        return "its files are in another format"
    if saved.head != "generate":
        return "it does not generate text"
    if saved.adapter and saved.adapter.beyond_plain_lora():
        return "its adapter changes more than a LoRA does; merge it into its base"
    if saved.config.trust_remote_code and getattr(model_config, "auto_map", None):
        return "it has code of its own"
    if plan.skeleton is None or type(plan.skeleton.config) is not type(model_config):
        return "its class does not take its config as it is"
    return "it is spread over several cards" if plan.devices == "auto" else None


def _keep_in_float32(skeleton: Any) -> None:
    """Widen the tensors that `from_pretrained` would."""
    kept = [*(skeleton._keep_in_fp32_modules_strict or ())]
    if skeleton.dtype == torch.float16:
        kept += skeleton._keep_in_fp32_modules or ()
    for name, tensor in (*skeleton.named_parameters(), *skeleton.named_buffers()):
        if tensor.is_floating_point() and any(re.search(glob.replace("*", ".*"), name) for glob in kept):
            tensor.data = tensor.data.float()


def _generation_config(source: Source) -> GenerationConfig:
    """The one that `from_pretrained` would give the model."""
    read = partial(GenerationConfig.from_pretrained, source.location, **source.options)
    try:
        return read()
    except OSError:
        return read(config_file_name="config.json", _from_model_config=True)
