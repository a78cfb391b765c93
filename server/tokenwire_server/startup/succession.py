"""An engine process's part in a reload: it configures its successor, or checks that it can take over."""

import os
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from tokenwire_server.api.errors import ForbiddenError, LoadError, NoRoomError, explained
from tokenwire_server.api.reply import ModelInfo
from tokenwire_server.config.predecessor import Predecessor
from tokenwire_server.config.resources import available_memory, return_freed_memory
from tokenwire_server.config.rollouts import is_in_rollouts
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.vision import processor
from tokenwire_server.models import gpu
from tokenwire_server.models.files import fingerprint
from tokenwire_server.models.files.source import ADAPTER_CONFIG, Source
from tokenwire_server.models.files.weight_files import weight_files
from tokenwire_server.serving.adapter_registry import AdapterRegistry


class Succession:
    """Build it once the model is loaded, and before its cache fills."""

    def __init__(
        self, config: Config, metadata: ModelMetadata, info: ModelInfo, registry: AdapterRegistry, ranks: int
    ) -> None:
        self._config, self._info, self._registry = config, info, registry
        self._shape = metadata.shape
        self._parts = _parts(config, metadata, info) if self._shape else {}
        self._resident_bytes: int = psutil.Process().memory_info().rss * ranks

    def changes(self) -> list[str]:
        """What differs from the predecessor beside the weights. Raises if its callers could not be served."""
        if not (predecessor := self._config.predecessor):
            return []
        old, new = predecessor.execution, self._info.execution
        if new.device != old.device or old.runner not in ("", new.runner):
            raise LoadError(f"it cannot run as the served model does; on {new.device}: {new.reason}")
        for limit in ("context_tokens", "max_running"):
            if (has := getattr(new, limit)) < (had := getattr(old, limit)):
                raise LoadError(f"its config or the free memory would lower {limit} from {had} to {has}")
        return [name for name, digest in self._parts.items() if digest != predecessor.parts[name]]

    def successor_config(self, source: str) -> Config:
        """The settings with which a restart would serve a caller's source. Raises before anything loads."""
        config, registry, execution = self._config, self._registry, self._info.execution
        if config.trust_remote_code:
            raise ForbiddenError(
                "with --trust-remote-code, a reload would run a caller's code; restart instead"
            )
        location = registry.allowed_source(source)
        assert self._shape
        with explained(f"cannot load {source!r}"):
            _check_is_full_checkpoint(Source.find(location))
        adapters = registry.kept()
        for adapter in adapters:
            if (adapter.name, adapter.source) not in config.adapter:  # its links may have changed since
                registry.allowed_source(adapter.source, is_in_rollouts(adapter.source, config.rollouts))
        self._check_room()
        return replace(
            config,
            model=location,
            revision=None,
            # Weights that fail the comparison are then refused, where a start would fall back to `generate`.
            backend="batching" if execution.backend == "batching" else config.backend,
            max_queued=self._info.max_queued,  # the default would shrink with the free memory
            predecessor=Predecessor(self._shape, execution, self._parts, adapters, registry.last_version),
        )

    def _check_room(self) -> None:
        """Both processes run side by side, and the new one takes what this one did."""
        gpus = list(filter(gpu.is_gpu, map(torch.device, self._info.execution.device.split(","))))
        for device in gpus:
            if held := gpu.held_bytes(device):  # another rank's card is as full as this one's
                place = f"{device}; start the server with a lower --kv-cache-bytes"
                _check_fits(held, gpu.free_bytes(device), place)
        return_freed_memory()
        cache = 0 if gpus else self._config.kv_cache_bytes or 0  # a default cache adapts to what is free
        _check_fits(self._resident_bytes + cache, available_memory(), "the host")


def _check_fits(needed: int, free: int, place: str) -> None:
    if needed > free:
        raise NoRoomError(
            f"the new model needs {needed / 2**30:.1f} GiB beside the old one, "
            f"and {free / 2**30:.1f} GiB is free on {place}"
        )


def _check_is_full_checkpoint(source: Source) -> None:
    if source.file(ADAPTER_CONFIG):
        raise LoadError("it is an adapter, and a reload takes a full checkpoint; use LoadAdapter")
    if folder := source.folder:
        if not source.has_model():
            raise LoadError("it lacks config.json or the weights; of a Trainer's folder, name one checkpoint")
        if not all(Path(os.path.normpath(path)).is_relative_to(folder) for path in weight_files(source)):
            raise ForbiddenError("the checkpoint names weight files outside its own folder")


def _parts(config: Config, metadata: ModelMetadata, info: ModelInfo) -> dict[str, str]:
    generation, sources = metadata.generation, metadata.sources
    saved = fingerprint.without_provenance(sources.weights.json("config.json"))
    templates = (generation.chat_template, generation.tool_template, generation.image_template)
    parts = {
        "model config": saved | {"use_cache": None},  # Trainer flips it, and it changes no token
        "dtype": info.precision,
        "served adapter": bool(sources.adapter),
        "tokenizer": (fingerprint.tokenizer_digest(metadata.tokenizer), generation.special_tokens),
        "chat template": (config.chat_template or templates, generation.response_template),
        "generation config": (generation.end_ids, generation.sampling, generation.rules),
        "image processor": bool(saved.get("vision_config")) and processor.read_ahead(sources.all),
        "pooling": metadata.pooling,
        "backend": info.execution.reason,
    }
    return {name: fingerprint.digest_of(part) for name, part in parts.items()}
