"""Reads a LoRA from transformers 4, where each expert had linear modules of its own and no stack existed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.lora.low_rank import BaseLayer, LowRank, Updates
from tokenwire_server.models.weights.names import expert_names

_EXPERT_TENSOR = re.compile(r"\.experts\.\d+\.")
# When peft stacks such an adapter, it refuses these or gives them another meaning.
_UNSTACKABLE = ("use_dora", "use_rslora", "lora_bias", "rank_pattern", "alpha_pattern")


def expert_modules(
    config: Any, tensors: Collection[str], layers: Mapping[str, BaseLayer]
) -> dict[str, BaseLayer]:
    """The linear modules that the base's stacks were made of, if the adapter has tensors for any."""
    if not any(map(_EXPERT_TENSOR.search, tensors)):
        return {}
    modules = {
        module: BaseLayer((layer.shape[0] // len(parts), layer.shape[1]))
        for path, layer in layers.items()
        for parts in expert_names(path, layer.experts)
        for module in parts
    }
    if modules and (settings := [name for name in _UNSTACKABLE if getattr(config, name)]):
        raise LoadError(
            f"the adapter has a LoRA for each expert and sets {', '.join(settings)}, "
            "which peft cannot carry over to stacked experts; merge it under transformers 4"
        )
    return modules


def stack_experts(updates: Updates, layers: Mapping[str, BaseLayer]) -> Updates:
    """The updates, with those on an expert's modules joined into one on their stack."""
    joined = dict(updates)
    for path, layer in layers.items():
        experts = [
            [joined.pop(module, None) for module in parts] for parts in expert_names(path, layer.experts)
        ]
        if found := next((update for parts in experts for update in parts if update), None):
            nothing = LowRank(torch.zeros_like(found.down), torch.zeros_like(found.up))
            whole = [[update or nothing for update in parts] for parts in experts]
            joined[path] = LowRank(
                torch.stack([torch.cat([update.down for update in parts]) for parts in whole]),
                torch.stack([torch.block_diag(*(update.up for update in parts)) for parts in whole]),
            )
    return joined
