"""Reads a saved adapter's config and tensors."""

import hashlib
import inspect
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import try_to_load_from_cache

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Task
from tokenwire_server.hf.quantized.bnb_layers import bitsandbytes
from tokenwire_server.models.files import formats
from tokenwire_server.models.files.source import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, COMPILED, Source
from tokenwire_server.models.files.weight_files import changed_error, parse_tensors

log = logging.getLogger(__name__)

PEFT_PREFIX = "base_model.model."
TASK_TYPES: dict[str, Task] = {
    "CAUSAL_LM": "generate",
    "SEQ_2_SEQ_LM": "generate",
    "SEQ_CLS": "classify",
    "FEATURE_EXTRACTION": "embed",
}
# Initialisers that leave the base as it is. PiSSA, OLoRA, LoftQ and their kin rewrite it on loading.
_HARMLESS_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")
# These rewrote the base from training data or with a random SVD, neither of which is saved.
_UNREPEATABLE_INITIALISERS = ("lora_ga", "corda", "pissa_niter_")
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


def open_adapter(source: Source, task: Task = "generate", max_bytes: int | None = None) -> AdapterFiles:
    """Read an adapter, and refuse one that the installed peft cannot run as it was trained."""
    with suppress(ModuleNotFoundError):  # an adapter does not need it
        bitsandbytes()
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    # unsloth adds notes on how it trained.
    settings = {name: v for name, v in source.json(ADAPTER_CONFIG).items() if not name.startswith("unsloth_")}
    if not settings:
        raise LoadError(f"{source.location!r} has no {ADAPTER_CONFIG}, so it is not a saved adapter")
    formats.check_adapter(source.location, settings)
    kind: Any = PEFT_TYPE_TO_CONFIG_MAPPING.get(settings.get("peft_type", ""))
    if kind is None:
        raise LoadError(f"the installed peft does not know the peft_type {settings.get('peft_type')!r}")
    known = inspect.signature(kind).parameters
    # peft would warn and go on, giving answers that the adapter never gave.
    if unknown := [name for name, value in settings.items() if name not in known and value]:
        raise LoadError(f"{ADAPTER_CONFIG} sets {', '.join(unknown)}, which the installed peft does not know")
    if (trained_for := settings.get("task_type")) and TASK_TYPES.get(trained_for) != task:
        raise LoadError(f"the adapter was trained for {trained_for}, and the server's task is to {task}")
    if (initialiser := str(settings.get("init_lora_weights"))).startswith(_UNREPEATABLE_INITIALISERS):
        raise LoadError(
            f"the initialiser {initialiser} changed the base in a way that peft cannot repeat; convert it to "
            "plain LoRA, by saving it with path_initial_model_for_weight_conversion"
        )
    weights = source.file(*ADAPTER_WEIGHT_FILES)
    if weights is None:
        raise LoadError(f"{source.location!r} has no {ADAPTER_WEIGHT_FILES[0]}")
    config = kind(**{name: value for name, value in settings.items() if name in known})
    data = _read_once(weights, max_bytes)
    saved = parse_tensors(weights.name, data)
    return AdapterFiles(source, settings, config, weights, hashlib.sha256(data).hexdigest(), saved)


def _read_once(path: Path, max_bytes: int | None) -> bytes:
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        check_size(before.st_size, max_bytes, "on disk")
        data = file.read(before.st_size)
        after = os.fstat(file.fileno())
    if (len(data), before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise changed_error(path)
    return data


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
