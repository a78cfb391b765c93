"""Fingerprints, by which a caller tells one version of a model from the next.

A fingerprint is "SAMPLED-WHOLE". WHOLE covers every byte of the weights and each setting that decides an
answer. SAMPLED is what result files of version 1 hold, by which they resume, so its rule cannot change. Both
come from contents alone, so replicas agree whatever their paths, devices and runners.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from tokenwire_server.models.files.source import Source
from tokenwire_server.models.files.weight_files import module_weights, tensor_digests, weight_files
from tokenwire_server.models.lora.files import AdapterFiles

_DIGITS = 32
_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")
# Keys of saved configs that say where or by what they were saved.
_PROVENANCE = frozenset(
    [
        *("_name_or_path", "_commit_hash", "_from_model_config", "transformers_version", "__version__"),
        *("base_model_name_or_path", "revision", "peft_version", "auto_mapping"),
    ]
)
_SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")


def saved_fingerprint(source: Source) -> str:
    """The fingerprint of a model's weights, config and code. Empty if that code keeps them elsewhere."""
    paths, config = weight_files(source), source.json("config.json")
    if not paths:
        return ""
    sampled, whole = tensor_digests(paths)
    classes = [name for name in (config.get("auto_map") or {}).values() if isinstance(name, str)]
    modules = sorted({paths[0].parent / f"{name.partition('.')[0]}.py" for name in classes})
    code = [path.read_bytes() for path in modules if path.is_file()]
    return with_settings(f"{_combined(*sampled)}-{_combined(*whole)}", without_provenance(config), code)


def loaded_fingerprint(saved: str, quantize: str, dtype: object) -> str:
    """The fingerprint of saved weights as --quantize and --dtype have rounded them."""
    if saved and quantize != "auto":
        sampled, _, whole = saved.partition("-")
        saved = f"{_combined(sampled, quantize)}-{whole}"
    return with_settings(saved, quantize, str(dtype))


def adapted_fingerprint(base: str, adapter: AdapterFiles) -> str:
    """The fingerprint of an adapter together with its base, since its answers depend on both."""
    sampled, _, whole = base.partition("-")
    scale = json.dumps([adapter.settings.get(name) or None for name in _SCALE_SETTINGS], sort_keys=True)
    # peft saves its sets as lists in no fixed order, and each version adds settings that are off.
    settings = {
        name: sorted(value) if isinstance(value, list) and isinstance(value[0], str) else value
        for name, value in without_provenance(adapter.settings).items()
        if value
    }
    return with_settings(f"{_combined(sampled, adapter.digest, scale)}-{whole}", adapter.digest, settings)


def with_settings(fingerprint: str, *settings: object) -> str:
    """A fingerprint that also covers these values: JSON's types, sets, bytes and dataclasses."""
    sampled, _, whole = fingerprint.partition("-")
    return fingerprint and f"{sampled}-{_combined(whole, _written(settings))}"


def digest_of(setting: object) -> str:
    return _combined(_written(setting))


def without_provenance(config: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config, less what differs when the same model is saved again elsewhere."""
    return {
        name: without_provenance(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _PROVENANCE
    }


def tokenizer_digest(tokenizer: Any) -> bytes:
    if hasattr(tokenizer, "backend_tokenizer"):
        # Truncation and padding come first, and are whatever the last call set.
        rules = tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2]
    else:
        rules = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(rules.encode()).digest()


def sentence_modules(sources: Iterable[Source]) -> list[object]:
    """The settings and weights that sentence-transformers has saved beside a transformer."""
    parts: list[object] = []
    for source in dict.fromkeys(sources):
        if listed := source.read_spare("modules.json"):
            parts += [listed, *(without_provenance(source.json(name)) for name in _SENTENCE_SETTINGS)]
            for folder in filter(None, (module["path"] for module in json.loads(listed))):
                parts += [source.read_spare(f"{folder}/config.json"), module_weights(source, folder)]
    return parts


def _written(value: object) -> str:
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if is_dataclass(value):
        return _plain({field.name: getattr(value, field.name) for field in fields(value)})
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    # A function's text has its address. The files that it was made from are hashed instead.
    return "function" if callable(value) else repr(value)


def _combined(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:_DIGITS]
