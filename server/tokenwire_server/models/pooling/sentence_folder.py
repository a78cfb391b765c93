"""Reads a sentence-transformers folder without that library: its pooling, later modules and prompts.

A module or a setting that would change the vectors, and that is not implemented here, stops the start.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import POOLING_MODES, Pooling, Vector, normalized
from tokenwire_server.models.layout import Layout
from tokenwire_server.models.source import Source
from tokenwire_server.models.weight_files import module_weights, parse_tensors

SETTINGS = "config_sentence_transformers.json"
_MODULES = "modules.json"
_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
# Older versions have a switch for each mode, and join the vectors in the order of POOLING_MODES.
_MODE_SWITCHES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_UNSUPPORTED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


def sentence_source(layout: Layout) -> Source | None:
    """The adapter or else its base, if it was saved by sentence-transformers."""
    for source in filter(None, [layout.adapter, layout.weights]):
        if (modules := source.spare_file(_MODULES)) and b"sentence_transformers" in modules.read_bytes():
            return source
    return None


def later_modules(source: Source) -> list[tuple[str, str]]:
    """The class and the folder of each module after the transformer, whose settings are checked."""
    listed = json.loads(source.read(_MODULES) or b"")
    for module in listed:
        if not module["type"].startswith("sentence_transformers."):
            raise _unsupported(source, f"the module {module['type']}")
    first, *others = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
    if first != ("Transformer", ""):
        raise _unsupported(source, f"a first module that is not a Transformer at its top, but a {first[0]}")
    settings = source.json(_TRANSFORMER_SETTINGS)
    if name := next(filter(settings.get, _UNSUPPORTED), None):
        raise _unsupported(source, f"the setting {name}")
    if "message" in (settings.get("modality_config") or {}):
        raise _unsupported(source, "a chat template around each text")
    return others


def longest_input(source: Source) -> int | None:
    return source.json(_TRANSFORMER_SETTINGS).get("max_seq_length")


def lowers_case(source: Source) -> bool:
    return bool(source.json(_TRANSFORMER_SETTINGS).get("do_lower_case"))


def read_embedder(source: Source, hidden_size: int) -> Pooling:
    modules = later_modules(source)
    if not modules or modules[0][0] != "Pooling":
        raise _unsupported(source, "no Pooling module after its Transformer")
    saved, settings = source.json(f"{modules[0][1]}/config.json"), source.json(SETTINGS)
    if not saved:
        raise LoadError(f"{source.location!r} lacks {modules[0][1]}/config.json, which says how to pool")
    switched = [
        m for m, name in zip(POOLING_MODES, _MODE_SWITCHES, strict=True) if saved.get(f"pooling_mode_{name}")
    ]
    modes = saved.get("pooling_mode") or switched or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
        raise _unsupported(source, f"the pooling mode {unknown[0]}")
    pooling = Pooling(
        task="embed",
        width=len(modes) * hidden_size,
        modes=modes,
        prompts={name: text or "" for name, text in (settings.get("prompts") or {}).items()},
        default_prompt=settings.get("default_prompt_name") or "",
        pools_prompt=saved.get("include_prompt", True),
        lowers_case=lowers_case(source),
    )
    for kind, folder in modules[1:]:
        pooling = _followed_by(pooling, source, kind, folder)
    if (width := settings.get("truncate_dim")) and width < pooling.width:
        pooling = replace(pooling, width=width, steps=[*pooling.steps, lambda vector: vector[:width]])
    return pooling


def _followed_by(pooling: Pooling, source: Source, kind: str, folder: str) -> Pooling:
    settings = source.json(f"{folder}/config.json")
    for name in ("module_input_name", "module_output_name"):
        if settings.get(name) not in (None, "sentence_embedding"):
            raise _unsupported(source, f"a {kind} module on {settings[name]}")
    if kind == "Normalize":
        return replace(pooling, steps=[*pooling.steps, normalized], is_normalized=True)
    if kind == "Dropout":
        return pooling
    if kind != "Dense" or settings.get("use_residual"):
        raise _unsupported(source, f"a {'residual ' * (kind == 'Dense')}{kind} module")
    steps = [*pooling.steps, _dense(source, folder, settings, pooling.width)]
    return replace(pooling, width=settings["out_features"], steps=steps, is_normalized=False)


def _dense(source: Source, folder: str, settings: dict[str, Any], inputs: int) -> Callable[[Vector], Vector]:
    if (saved := module_weights(source, folder)) is None:
        raise LoadError(f"{source.location!r} has no weights in {folder}")
    tensors = parse_tensors(*saved)
    linear = torch.nn.Linear(inputs, settings["out_features"], settings.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in tensors.items()})
    name = settings.get("activation_function", "torch.nn.Tanh")
    if not (
        name.startswith("torch.nn.") and (activation := getattr(torch.nn, name.rpartition(".")[2], None))
    ):
        raise _unsupported(source, f"the activation {name}")
    layer = torch.nn.Sequential(linear, activation()).eval().requires_grad_(False)

    def apply(vector: Vector) -> Vector:
        result: Vector = layer(torch.from_numpy(vector)).numpy()
        return result

    return apply


def _unsupported(source: Source, what: str) -> LoadError:
    return LoadError(
        f"{source.location!r} is a sentence-transformers model with {what}, which is not supported"
    )
