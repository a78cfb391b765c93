"""Checks that a checkpoint's tensors and its model's parameters match, one for one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Head
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.hf.quantized.packed_tensor import Int4Weight
from tokenwire_server.models.files.formats import ADVICE
from tokenwire_server.models.files.source import ADAPTER_CONFIG

# Saved tensors that have no part in next-token logits, beyond those that a class lists itself.
_HARMLESS = re.compile(
    "|".join(
        [
            r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask)$",  # old buffers
            r"\.(attn|attention)\.bias$",  # GPT-2's causal mask
            r"(^|\.)(mtp\w*|medusa_head)\.",  # heads that draft later tokens
            r"^(v_head|value_head)\.",  # the critic of PPO training
            r"\.(k_scale|v_scale|kv_scale|_extra_state)$",  # for other engines' 8-bit KV caches and layers
        ]
    )
)
_SCALE = re.compile(r"\.(weight_scale\w*|input_scale|scales|absmax|SCB)$")


def check_tensors(name: str, model: Any, report: Mapping[str, Collection[str]]) -> None:
    """Refuse a model with a tensor missing, which would be random, or unused, which is another model's."""
    saved_as = (model.config.architectures or [""])[0]
    missing, unexpected = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    tree, config = ModuleTree.of(model), model.config.get_text_config(decoder=True)
    if scales := [t for t in unexpected if _SCALE.search(t) and not is_spare(t, tree, config)]:
        raise LoadError(
            f"{name!r} has scales, such as {scales[0]}, of a quantization that transformers cannot read from "
            f"its config.json; {ADVICE}"
        )
    if missing and saved_as.endswith("Model") and all(t.startswith(f"{tree.head}.") for t in missing):
        raise LoadError(
            f"{name!r} was saved as a {saved_as}, without a head, as embedding models are; try --task embed"
        )
    if missing:
        raise LoadError(
            f"{name!r} lacks {len(missing)} of its tensors, such as {missing[0]}"
            + _prefix_hint(missing, unexpected)
        )
    if strays := [tensor for tensor in unexpected if ".lora_" in tensor]:
        raise LoadError(f"{name!r} holds adapter tensors, such as {strays[0]}, and no {ADAPTER_CONFIG}")
    # The model computes these itself, and older versions saved them, with or without the base's prefix.
    prefix = f"{model.base_model_prefix}."
    buffers = {path.removeprefix(prefix) for path, _ in model.named_buffers(remove_duplicate=False)}
    unexpected = [tensor for tensor in unexpected if tensor.removeprefix(prefix) not in buffers]
    # AutoGPTQ saved a bias of zeros for each layer that has none.
    quantized = (path for path, weight in model.named_parameters() if isinstance(weight, Int4Weight))
    zero_biases = {path.removesuffix("weight") + "bias" for path in quantized}
    unexpected = [tensor for tensor in unexpected if tensor not in zero_biases]
    if unused := [tensor for tensor in unexpected if not is_spare(tensor, tree, config)]:
        raise LoadError(
            f"{name!r} has {len(unused)} tensors that {type(model).__name__} does not use, such as "
            f"{unused[0]}; correct its config.json, or remove them if they are leftovers"
        )


def without_other_heads(
    model: Any, report: Mapping[str, Collection[Any]], task: Head, adapter_tensors: Collection[str]
) -> dict[str, list[str]]:
    """A classifier's or an embedder's report, less the heads that it does not use or its adapter brings."""
    for tensor, saved, wanted in sorted(report["mismatched_keys"]):
        if tensor not in adapter_tensors:
            raise LoadError(f"{tensor} has shape {tuple(saved)}, where config.json needs {tuple(wanted)}")
    prefix = f"{model.base_model_prefix}."
    parts = {name for name, _ in model.base_model.named_children()}
    replaces_head = task == "embed" or bool(adapter_tensors)

    def part_of(tensor: str) -> str:
        return tensor.removeprefix(prefix).partition(".")[0]

    return {
        "missing_keys": [
            tensor
            for tensor in report["missing_keys"]
            if tensor not in adapter_tensors and not (task == "embed" and part_of(tensor) == "pooler")
        ],
        "unexpected_keys": [
            tensor
            for tensor in report["unexpected_keys"]
            if part_of(tensor) in parts or not (replaces_head or part_of(tensor) == "pooler")
        ],
    }


def is_spare(tensor: str, tree: ModuleTree, config: Any) -> bool:
    """Whether a saved tensor has no part in a text's logits."""
    return bool(_HARMLESS.search(tensor)) or tree.is_left_out(tensor) or _drafts(tensor, config)


def _drafts(tensor: str, config: Any) -> bool:
    """Whether it is in a multi-token prediction layer, which DeepSeek and GLM number after the last."""
    extra = getattr(config, "num_nextn_predict_layers", 0) or getattr(config, "num_mtp_layers", 0)
    layer = re.search(r"\.layers\.(\d+)\.", tensor)
    return bool(extra and layer and 0 <= int(layer[1]) - config.num_hidden_layers < extra)


def _prefix_hint(missing: list[str], unexpected: list[str]) -> str:
    wanted = max(missing, key=len)
    for saved in unexpected:
        if saved.endswith(f".{wanted}"):
            return f"; its names have the extra prefix {saved.removesuffix(wanted)!r}, so save it without"
    return ""
