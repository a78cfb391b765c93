"""Finds the saved folders that make up the served model: its weights, its adapter and their neighbours."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.config.settings import Config
from tokenwire_server.models.files import formats
from tokenwire_server.models.files.hub import NoSuchModelError
from tokenwire_server.models.files.metadata import VOCABULARY_FILES, find_tokenizer
from tokenwire_server.models.files.parents import run_folders, trainer_folders
from tokenwire_server.models.files.source import ADAPTER_CONFIG, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointSources:
    """The sources of a served model's weights and adapter."""

    weights: Source
    adapter: Source | None
    base_sources: list[Source]  # where the base's tokenizer, chat template and settings may be, nearest first
    trusted: tuple[Source, ...] = ()  # the sources whose code may run; never a named adapter
    base_tokenizer: Any = None  # once it is loaded, since its files may change

    @property
    def all(self) -> list[Source]:
        """Every place that may have the tokenizer, chat template and settings, nearest first."""
        return list(dict.fromkeys([*self.adapter_sources, *self.base_sources]))

    @cached_property
    def adapter_sources(self) -> list[Source]:
        """The adapter, and the folders above it that belong to it."""
        if self.adapter is None:
            return []
        certain = _trainer_sources(self.adapter)
        possible = _with_parents(self.adapter, run_folders)
        return [source for source in possible if source in certain or self._fits_base(source)]

    def _fits_base(self, parent: Source) -> bool:
        """Whether a folder above the adapter has no vocabulary, the base's, or an extension of it."""
        if not parent.file(*VOCABULARY_FILES):
            return True
        base = self.base_tokenizer or find_tokenizer(self.base_sources, self.weights in self.trusted)
        if base is None:
            return True
        try:
            found = find_tokenizer([parent], self.adapter in self.trusted)
        except Exception as error:  # the folder may hold anything at all
            problem = f"cannot be loaded ({type(error).__name__})"
        else:
            if found is None or found.get_vocab().items() >= base.get_vocab().items():
                return True
            problem = "neither equals nor extends the base's"
        log.warning("skipping %s, the folder above the adapter: its tokenizer %s", parent.location, problem)
        return False


def find_sources(config: Config) -> CheckpointSources:
    model = Source.find(config.model, config.revision)
    if config.revision and model.folder:
        raise LoadError(f"--revision is for hub models, and {config.model!r} is a local folder")
    given_base = Source.find(config.base_model) if config.base_model else None
    if not model.file(ADAPTER_CONFIG):
        _check_is_model(model)
        trusted = (model,) if config.trust_remote_code else ()
        return CheckpointSources(
            model, None, [*_trainer_sources(model), *filter(None, [given_base])], trusted
        )

    formats.check_adapter(model.location, model.json(ADAPTER_CONFIG))
    base = given_base or _recorded_base(model)
    _check_is_model(base)
    return CheckpointSources(
        base, model, _trainer_sources(base), (base, model) if config.trust_remote_code else ()
    )


def _trainer_sources(source: Source) -> list[Source]:
    return _with_parents(source, trainer_folders)


def _with_parents(source: Source, find_parents: Callable[[Path], list[Path]]) -> list[Source]:
    """The source, and if it is a folder, those of the folders above it that `find_parents` gives."""
    parents = find_parents(source.folder) if source.folder else []
    return [source, *(Source(str(path)) for path in parents)]


def _recorded_base(adapter: Source) -> Source:
    """The base that peft would load. Weights beside the adapter may have it merged into them already."""
    try:
        base = _find_recorded(adapter)
    except LoadError as error:
        if adapter.folder and adapter.has_model():
            raise _may_be_merged(adapter, "its recorded base cannot be found") from error
        raise
    is_itself = base.folder.samefile(adapter.folder) if base.folder and adapter.folder else base == adapter
    if is_itself and adapter.has_model():
        raise _may_be_merged(adapter, "it records that model as its base")
    return base


def _may_be_merged(adapter: Source, problem: str) -> LoadError:
    return LoadError(
        f"{adapter.location!r} holds a model and an adapter, and {problem}. If the adapter is merged into "
        f"that model, remove {ADAPTER_CONFIG}; if not, give the same place as --base-model"
    )


def _find_recorded(adapter: Source) -> Source:
    settings = adapter.json(ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    if not name:
        raise LoadError(f"the adapter {adapter.location!r} records no base; name it with --base-model")
    if adapter.folder and not Path(name).exists() and (adapter.folder / name).is_dir():
        name = str(adapter.folder / name)
    try:
        # Older versions of unsloth wrote their name there.
        return Source.find(name, None if settings.get("revision") == "unsloth" else settings.get("revision"))
    except NoSuchModelError as error:
        raise LoadError(f"the adapter's recorded base is gone; name it with --base-model ({error})") from None
    except LoadError as error:
        raise LoadError(f"the adapter's base: {error}") from None


def _check_is_model(source: Source) -> None:
    if source.folder and not source.has_model() and (foreign := formats.of_folder(source.folder)):
        raise LoadError(foreign)
    if source.file("config.json"):
        formats.check_quantization(source.location, source.json("config.json"), source.folder)
        return
    inner = (
        sorted({path.parent.name for path in source.folder.glob("*/*config.json")}) if source.folder else []
    )
    advice = f"; give one of the folders in it: {', '.join(inner[:20])}" if inner else ""
    raise LoadError(f"{source.location!r} has no config.json, so it is not a saved model{advice}")
