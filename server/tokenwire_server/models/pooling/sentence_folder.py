"""Reads a sentence-transformers folder without that library: its pooling, later modules and prompts.

A module or a setting that would change the vectors, and that is not implemented here, stops the start.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import POOLING_MODES, Pooling, TextTemplate, Vector, normalized
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.files.weight_files import module_weights, parse_tensors

SETTINGS = "config_sentence_transformers.json"
_MODULES = "modules.json"
# The library reads the first of these that exists.
_SETTINGS_KINDS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# The transformer's settings that are applied, or that change no result. Any other stops the start.
_KNOWN = {"max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"}
_KNOWN |= {"unpad_inputs"}
_KNOWN_INSIDE = {
    "model_kwargs": {"trust_remote_code", "attn_implementation"},
    "processor_kwargs": {"trust_remote_code", "model_max_length", "padding_side"},
    "config_kwargs": {"trust_remote_code", "use_cache"},
    "processing_kwargs": {"chat_template"},
}
# Arguments of apply_chat_template that are no variables of the template.
_TOKENIZING = {"padding", "truncation", "max_length", "return_tensors", "restore_suffix", "chat_template"}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_OUTPUTS |= {"text-generation": "logits"}
# Older versions have a switch for each mode, and join the vectors in the order of POOLING_MODES.
_MODE_SWITCHES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)


def sentence_source(sources: CheckpointSources) -> Source | None:
    """The adapter or else its base, if it was saved by sentence-transformers."""
    for source in filter(None, [sources.adapter, sources.weights]):
        if (modules := source.spare_file(_MODULES)) and b"sentence_transformers" in modules.read_bytes():
            return source
    return None


def transformer_settings(source: Source) -> dict[str, Any]:
    files = (source.json(f"sentence_{kind}_config.json") for kind in _SETTINGS_KINDS)
    return {_OLD_NAMES.get(name, name): value for name, value in next(filter(None, files), {}).items()}


def _later_modules(source: Source, task: str) -> list[tuple[str, str]]:
    """The class and the folder of each module after the transformer, which must be one for `task`."""
    listed = json.loads(source.read(_MODULES) or b"")
    for module in listed:
        if not module["type"].startswith("sentence_transformers."):
            raise _unsupported(source, f"the module {module['type']}")
    first, *others = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
    if first != ("Transformer", ""):
        raise _unsupported(source, f"a first module that is not a Transformer at its top, but a {first[0]}")
    _check_transformer(source, task)
    return others


def _check_transformer(source: Source, task: str) -> None:
    settings = transformer_settings(source)
    for name, value in settings.items():
        if name in _KNOWN_INSIDE:
            if unknown := sorted((value or {}).keys() - _KNOWN_INSIDE[name]):
                raise _unsupported(source, f"the setting {unknown[0]} in its transformer's {name}")
        elif name not in _KNOWN and value:
            raise _unsupported(source, f"the setting {name}")
    if settings.get("transformer_task", task) != task:
        raise _unsupported(source, f"a transformer for {settings['transformer_task']}")
    for name, entry in (settings.get("modality_config") or {}).items():
        way = (entry.get("method"), entry.get("method_output_name"))
        if name in ("text", "message") and way != ("forward", _OUTPUTS[task]):
            raise _unsupported(source, f"texts that go through {way[0]} to {way[1]}")


def longest_input(source: Source) -> int | None:
    settings = transformer_settings(source)
    return (settings.get("processor_kwargs") or {}).get("model_max_length") or settings.get("max_seq_length")


def _with_input_settings(pooling: Pooling, source: Source) -> Pooling:
    """Adds what the library does to a text before the transformer."""
    saved, settings = transformer_settings(source), source.json(SETTINGS)
    template = None
    if message := (saved.get("modality_config") or {}).get("message"):
        variables = (saved.get("processing_kwargs") or {}).get("chat_template") or {}
        if unknown := sorted(variables.keys() & _TOKENIZING):
            raise _unsupported(source, f"the setting {unknown[0]} for its chat template")
        if saved.get("do_lower_case"):
            raise _unsupported(source, "do_lower_case beside a chat template")
        if message.get("format") not in ("flat", "structured"):
            raise _unsupported(source, f"the message format {message.get('format')}")
        template = TextTemplate("", True, message["format"] == "structured", variables)
    return replace(
        pooling,
        prompts={name: text or "" for name, text in (settings.get("prompts") or {}).items()},
        default_prompt=settings.get("default_prompt_name") or "",
        lowers_case=bool(saved.get("do_lower_case")),
        template=template,
        pools_prompt=pooling.pools_prompt or bool(template),  # the library cannot find a prompt in a template
    )


def read_cross_encoder(source: Source, classifier: Pooling, is_causal: bool) -> Pooling:
    """`classifier` with the folder's prompts and template, and a causal reranker's way to its score."""
    modules = _later_modules(source, "text-generation" if is_causal else "sequence-classification")
    if (kinds := [kind for kind, _ in modules]) != (["LogitScore"] if is_causal else []):
        raise _unsupported(source, f"{' and '.join(kinds) or 'nothing'} after its Transformer")
    if is_causal:
        saved = source.json(f"{modules[0][1]}/config.json")
        true_id, false_id = saved.get("true_token_id"), saved.get("false_token_id")
        if true_id is None:
            raise LoadError(f"{source.location!r} lacks the true_token_id of {modules[0][1]}/config.json")

        def log_odds(logits: Vector) -> Vector:
            odds: Vector = logits[[true_id]] - (0 if false_id is None else logits[false_id])
            return odds

        classifier = replace(classifier, modes=["lasttoken"], steps=[log_odds], reads_logits=True)
    return _with_input_settings(classifier, source)


def read_embedder(source: Source, hidden_size: int) -> Pooling:
    modules = _later_modules(source, "feature-extraction")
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
        "embed", len(modes) * hidden_size, modes, pools_prompt=saved.get("include_prompt", True)
    )
    pooling = _with_input_settings(pooling, source)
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
