"""A saved adapter's config and tensors."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import try_to_load_from_cache

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Head
from tokenwire_server.models.files.source import COMPILED, Source

log = logging.getLogger(__name__)

PEFT_PREFIX = "base_model.model."
TASK_TYPES: dict[str, Head] = {
    "CAUSAL_LM": "generate",
    "SEQ_2_SEQ_LM": "generate",
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "tag",
    "FEATURE_EXTRACTION": "embed",
}
# Initialisers that leave the base as it is. PiSSA, OLoRA, LoftQ and their kin rewrite it on loading.
_HARMLESS_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")
# LoRA settings that our own code implements, or that matter in training only.
_PLAIN_SETTINGS = frozenset(
    [
        *("alpha_pattern", "exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform"),
        *("lora_alpha", "lora_bias", "r", "rank_pattern", "target_modules", "use_dora", "use_rslora"),
        *("auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "inference_mode"),
        *("lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size", "revision"),
        *("runtime_config", "target_parameters", "task_type"),
    ]
)


@dataclass(frozen=True)
class AdapterFiles:
    """A saved adapter: its config and its tensors, as they were when their files were read."""

    source: Source
    settings: dict[str, Any]  # adapter_config.json; fitting it clears what is only about towers
    config: Any  # the same, as peft reads it
    weights: Path
    digest: str  # of the very bytes that `saved` was parsed from
    saved: Mapping[str, torch.Tensor] = field(repr=False, compare=False)
    names: Mapping[str, str] | None = None  # each tensor that is used, with its name in the loaded model

    def tensors(self) -> dict[str, torch.Tensor]:
        """The adapter's tensors, named after the base's layer or parameter that each belongs to."""
        tensors = {_unprefixed(name): tensor for name, tensor in self.saved.items()}
        return tensors if self.names is None else {name: tensors[saved] for saved, name in self.names.items()}

    def is_as_saved(self) -> bool:
        """Whether no tensor is renamed or left out."""
        return {name.removeprefix(PEFT_PREFIX) for name in self.saved} == self.shapes.keys()

    def only(self, is_kept: Callable[[str], bool]) -> Self:
        """An adapter that is not yet fitted, with some of its tensors, so that the others can be freed."""
        return replace(self, saved={n: tensor for n, tensor in self.saved.items() if is_kept(_unprefixed(n))})

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def beyond_plain_lora(self) -> list[str]:
        """The settings that do more than add a low-rank update to linear layers, routers and experts."""
        if self.settings["peft_type"] != "LORA":
            return [f"peft_type {self.settings['peft_type']}"]
        neutral = {"bias": ("none",), "init_lora_weights": _HARMLESS_INITIALISERS}
        return [
            name
            for name, value in self.settings.items()
            if name not in _PLAIN_SETTINGS and value and value not in neutral.get(name, ())
        ]


def _unprefixed(name: str) -> str:
    return name.replace(COMPILED, "").removeprefix(PEFT_PREFIX)


def check_size(size: int, limit: int | None, where: str) -> None:
    if limit is not None and size > limit:
        raise LoadError(f"the adapter has {size} bytes {where}, and --max-adapter-bytes is {limit}")


def check_architecture(adapter: AdapterFiles, base: Source) -> None:
    """Refuse an adapter that records a base of another model type, whose layers may have the same shapes."""
    recorded = str(adapter.settings.get("base_model_name_or_path"))
    if recorded == base.location:
        return
    trained_on = None
    with suppress(OSError, ValueError, AttributeError):  # the record may name anything at all
        path = Path(recorded) / "config.json"
        found = path if path.is_file() else try_to_load_from_cache(recorded, "config.json")
        trained_on = _model_types(json.loads(Path(str(found)).read_bytes()))
    served = _model_types(base.json("config.json"))
    if not (trained_on and trained_on[0]):
        log.warning(
            "an adapter records the base %r, and cannot be verified to fit %r", recorded, base.location
        )
    elif trained_on[0] not in served and served[0] not in trained_on:
        raise LoadError(f"the adapter was trained on a {trained_on[0]} model, and this base is a {served[0]}")


def _model_types(config: dict[str, Any]) -> tuple[str | None, str | None]:
    """A model's type, and its language model's if it is multimodal."""
    return config.get("model_type"), (config.get("text_config") or {}).get("model_type")
