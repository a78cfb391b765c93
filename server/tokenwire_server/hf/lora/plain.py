"""Reads a plain LoRA, whether it is the --model or named. It must leave its base untouched."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.lora.low_rank import BaseLayer, LowRank, Updates, low_rank
from tokenwire_server.models.lora.per_expert import expert_modules, stack_experts

ADVICE = "serve it as the --model instead"
LORA_TENSOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|magnitude_vector)(?:\.weight)?")


def read_plain(adapter: AdapterFiles, layers: Mapping[str, BaseLayer]) -> Updates:
    if settings := adapter.beyond_plain_lora():
        raise LoadError(f"the adapter uses {', '.join(settings)}, so it cannot share its base; {ADVICE}")
    config, by_wrapper = adapter.config, _tensors_by_wrapper(adapter, layers)
    experts = expert_modules(config, by_wrapper, layers)
    known = {**layers, **experts}
    # Under transformers 4 a router could be a linear module too.
    modules = [*experts, *(path for path, layer in layers.items() if not layer.is_bare or path in by_wrapper)]
    targets = {path: path for path in _targeted_modules(config, modules)} | _targeted_parameters(
        config, layers
    )
    for wrapper, parts in sorted(by_wrapper.items()):
        if wrapper not in targets and wrapper not in known:
            raise LoadError(
                f"the adapter's tensor {wrapper}.lora_{next(iter(parts))} matches no linear layer of the "
                f"base, and no experts among its target_parameters; if this is the right base, {ADVICE}"
            )
    if not by_wrapper or (
        lacking := [path for wrapper, path in targets.items() if wrapper not in by_wrapper]
    ):
        layer = lacking[0] if by_wrapper else "any layer"
        raise LoadError(f"the adapter has no tensors for {layer}; was it trained on another base?")
    if strays := sorted(by_wrapper.keys() - targets):
        raise LoadError(f"the adapter has tensors for {strays[0]}, which its target_modules leave out")
    updates = {}
    for wrapper, target in targets.items():
        path = target.removesuffix(".weight")
        updates[path] = read_update(config, target, known[path], by_wrapper[wrapper])
    return stack_experts(updates, layers) if experts else updates


def _tensors_by_wrapper(
    adapter: AdapterFiles, layers: Mapping[str, BaseLayer]
) -> dict[str, dict[str, Tensor]]:
    """The LoRA tensors by the path of peft's wrapper that held them, and then by their own name."""
    by_wrapper: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in adapter.tensors().items():
        match = LORA_TENSOR.fullmatch(name)
        if not match:
            # peft saves the head's own weights beside a LoRA on it.
            base = layers.get(name.removesuffix(".base_layer.weight"))
            if (
                base
                and base.weight
                and tensor.shape == base.shape
                and torch.equal(tensor.float(), base.weight())
            ):
                continue
            raise LoadError(f"the adapter's tensor {name} would change the shared base; {ADVICE}")
        if not tensor.isfinite().all():
            raise LoadError(f"the adapter's tensor {name} is not finite")
        by_wrapper[match[1]][match[2]] = tensor
    return by_wrapper


def _targeted_modules(config: Any, paths: Collection[str]) -> list[str]:
    from peft.tuners.tuners_utils import check_target_module_exists

    if not (config.target_modules or config.target_parameters):
        raise LoadError(f"the adapter names no target_modules; {ADVICE}")
    if config.target_modules == "all-linear":
        return [path for path in paths if path.rpartition(".")[2] != "lm_head"]
    return [path for path in paths if check_target_module_exists(config, path)]


def _targeted_parameters(config: Any, layers: Mapping[str, BaseLayer]) -> dict[str, str]:
    """The parameters that the config selects, by the path of peft's wrapper around each."""
    endings = tuple(f".{ending}" for ending in config.target_parameters or ())
    targets: dict[str, str] = {}
    # peft wraps a module once for each of its targeted parameters, so the last has the outermost wrapper.
    for path, layer in reversed(list(layers.items())):
        parameter = path if layer.experts else f"{path}.weight"
        if f".{parameter}".endswith(endings):
            wrapper = parameter.rpartition(".")[0]
            while wrapper in targets:
                wrapper += ".base_layer"
            targets[wrapper] = parameter
    return targets


def read_update(config: Any, target: str, base: BaseLayer, parts: dict[str, Tensor]) -> LowRank:
    """One layer's update from its LoRA tensors, which must have the shapes that the config gives them."""
    from peft.utils.other import get_pattern_key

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
