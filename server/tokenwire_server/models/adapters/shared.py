"""Reads a named adapter. It shares its base with others, and so must leave that base untouched."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.adapters.files import AdapterFiles
from tokenwire_server.models.adapters.low_rank import BaseLayer, LowRank, Updates, low_rank

ADVICE = "serve it as the --model instead"
_TENSOR_NAME = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|magnitude_vector)(?:\.weight)?")


def read_shared(adapter: AdapterFiles, layers: Mapping[str, BaseLayer]) -> Updates:
    if settings := adapter.beyond_plain_lora():
        raise LoadError(f"the adapter uses {', '.join(settings)}, so it cannot share its base; {ADVICE}")
    targets = _targets(adapter.config, layers)
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in adapter.tensors().items():
        match = _TENSOR_NAME.fullmatch(name)
        if not match:
            # peft saves the head's own weights beside a LoRA on it.
            base = layers.get(name.removesuffix(".base_layer.weight"))
            if base and base.weight and torch.equal(tensor.float(), base.weight()):
                continue
            raise LoadError(f"the adapter's tensor {name} would change the shared base; {ADVICE}")
        if match[1] not in targets and match[1] not in layers:
            raise LoadError(
                f"the adapter's tensor {name} matches no linear layer of the base, and no targeted experts; "
                f"if this is the right base, {ADVICE}"
            )
        if not tensor.isfinite().all():
            raise LoadError(f"the adapter's tensor {name} is not finite")
        by_layer[match[1]][match[2]] = tensor
    if not by_layer or (
        lacking := [target for wrapper, target in targets.items() if wrapper not in by_layer]
    ):
        layer = lacking[0] if by_layer else "any layer"
        raise LoadError(f"the adapter has no tensors for {layer}; was it trained on another base?")
    if strays := sorted(by_layer.keys() - targets):
        raise LoadError(f"the adapter has tensors for {strays[0]}, which its target_modules leave out")
    return {
        target.removesuffix(".weight"): _update(adapter.config, target, layers, by_layer[wrapper])
        for wrapper, target in targets.items()
    }


def _targets(config: Any, layers: Mapping[str, BaseLayer]) -> dict[str, str]:
    """The modules and parameters that the config selects, by the path of peft's wrapper around each."""
    from peft.tuners.tuners_utils import check_target_module_exists

    modules = [path for path, layer in layers.items() if not layer.is_bare]
    if config.target_modules == "all-linear":
        targets = {path: path for path in modules if path.rpartition(".")[2] != "lm_head"}
    else:
        targets = {path: path for path in modules if check_target_module_exists(config, path)}
    endings = tuple(f".{ending}" for ending in config.target_parameters or ())
    # peft wraps a module once for each of its targeted parameters, so the last has the outermost wrapper.
    for path, layer in reversed(list(layers.items())):
        parameter = path if layer.experts else f"{path}.weight"
        if f".{parameter}".endswith(endings):
            wrapper = parameter.rpartition(".")[0]
            while wrapper in targets:
                wrapper += ".base_layer"
            targets[wrapper] = parameter
    return targets


def _update(config: Any, target: str, layers: Mapping[str, BaseLayer], parts: dict[str, Tensor]) -> LowRank:
    from peft.utils.other import get_pattern_key

    base = layers[target.removesuffix(".weight")]
    if base.is_bare and (config.use_dora or config.lora_bias):
        raise LoadError(f"peft has no DoRA or LoRA bias for a parameter, such as {target}")
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, target), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, target), config.lora_alpha)
    width = rank * (base.experts or 1)
    outputs, inputs = base.shape
    expected: dict[str, tuple[int, ...]] = {"A.weight": (width, inputs), "B.weight": (outputs, width)}
    if config.lora_bias:
        expected["B.bias"] = (outputs,)
    if config.use_dora:
        expected["magnitude_vector"] = (outputs,)
    for part in sorted(expected.keys() | parts.keys()):
        found = tuple(parts[part].shape) if part in parts else None
        if found != expected.get(part):
            raise LoadError(
                f"the adapter's tensor {target}.lora_{part} has shape {found}, "
                f"where its config and this base need {expected.get(part)}"
            )
    scaling = alpha / (math.sqrt(rank) if config.use_rslora else rank)
    return low_rank(
        base,
        parts["A.weight"],
        parts["B.weight"],
        scaling,
        parts.get("B.bias"),
        parts.get("magnitude_vector"),
    )
