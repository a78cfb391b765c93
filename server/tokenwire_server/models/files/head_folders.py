"""The folders that may hold a model's multi-token head."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import metadata_load, try_to_load_from_cache

from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.files.hub import could_be_hub_id
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.files.weight_files import download_shards


def head_folders(sources: CheckpointSources, prefix: str) -> Iterator[tuple[str, Path]]:
    """Names and folders, nearest first: the served one, an adapter's base, and a full fine-tune's base.

    A hub id from --base-model gets its shards with tensors of that prefix. One that a card names gets none,
    since nobody has asked for those gigabytes.
    """
    near = [*filter(None, [sources.adapter]), sources.weights, *sources.base_sources]
    for source in dict.fromkeys(near):
        if source not in (sources.adapter, sources.weights):
            download_shards(source, prefix)
        if folder := _on_this_machine(source.location, source.options["revision"]):
            yield source.location, folder
    for source in sources.base_sources:
        for name in _recorded_bases(source):
            if folder := _on_this_machine(name):
                yield name, folder


def _on_this_machine(name: str, revision: str | None = None) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    for file in ("config.json", "adapter_config.json") if could_be_hub_id(name) else ():
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached).parent
    return None


def _recorded_bases(source: Source) -> list[str]:
    """Trainer and TRL name the base in the model card, and unsloth and transformers 4 in config.json."""
    folder, card = _on_this_machine(source.location, source.options["revision"]), None
    with suppress(Exception):  # a card is free text
        card = folder and metadata_load(folder / "README.md")
    config, named = source.json("config.json"), (card or {}).get("base_model")
    names = [
        *(named if isinstance(named, list) else [named]),
        *map(config.get, ("model_name", "_name_or_path")),
    ]
    return [name for name in names if name and isinstance(name, str)]
