"""Loads and unloads the named adapters, which a request chooses from with its `adapter` field."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from tokenwire_server.api.errors import (
    ForbiddenError,
    InvalidRequestError,
    LoadError,
    NoRoomError,
    UnsupportedError,
)
from tokenwire_server.api.limits import check_size
from tokenwire_server.api.reply import AdapterInfo, ModelInfo
from tokenwire_server.config import values
from tokenwire_server.config.predecessor import KeptAdapter, Predecessor
from tokenwire_server.config.settings import HUB_PREFIX, Config
from tokenwire_server.engine.backend import Backend
from tokenwire_server.models.files.parents import readable_paths, run_folders
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.served_models import ModelCard, ServedModels

log = logging.getLogger(__name__)

SERVED_VERSION = 1  # of the adapter that is the served model, if there is one; named adapters follow
_MAX_SOURCE_BYTES = 1024


@dataclass(frozen=True)
class Entry:
    preparer: RequestPreparer
    info: AdapterInfo | None = None
    digest: str = ""  # of a named adapter's weights and config, without its base

    def card(self) -> ModelCard:
        preparer, vocabulary = self.preparer, self.preparer.vocabulary
        temperature = preparer.do_sample_temperature
        return ModelCard(
            preparer.fingerprint, vocabulary.special_ids, vocabulary.named_tokens, temperature, self.info
        )


class AdapterRegistry:
    """The request preparers of the served model and of each named adapter.

    Readers take no lock: a change swaps in a new registry, and a request keeps the entry that it found.
    """

    def __init__(
        self,
        served: RequestPreparer,
        read: Callable[[str, str, int], Entry],
        config: Config,
        read_base: Callable[[], RequestPreparer],
    ) -> None:
        """`read` loads an adapter from a name, a source and a version, or raises a LoadError.

        `read_base` gives the base without the served adapter, or raises an UnsupportedError.
        """
        try:
            self._models = ServedModels(Entry(served), Entry(read_base()))
        except UnsupportedError as error:
            self._models = ServedModels(Entry(served), None, str(error))
        self._read = read
        self._config = config
        self.last_version = SERVED_VERSION
        self._changing = threading.Lock()

    def cards(self) -> ServedModels[ModelCard]:
        models = self._models
        named = {name: entry.card() for name, entry in models.named.items()}
        base = models.base.card() if models.base else None
        return ServedModels(models.served.card(), base, models.why_no_base, named)

    def preparer(self, name: str) -> RequestPreparer:
        return self._models.find(name).preparer

    def load(self, name: str, source: str) -> AdapterInfo:
        if not values.ADAPTER_NAME.fullmatch(name):
            raise InvalidRequestError("name", f"must be {values.ADAPTER_NAME_RULE}")
        with self._changing:
            limit, named = self._config.max_adapters, self._models.named
            if name not in named and len(named) >= limit:
                raise NoRoomError(f"the server holds {limit} adapters, which is its limit; unload one first")
            self.last_version += 1
            entry = self._read(name, source, self.last_version)
            self._models = replace(self._models, named={**named, name: entry})
        assert entry.info
        log.info("loaded the adapter %r from %r as version %d", name, source, entry.info.version)
        return entry.info

    def unload(self, name: str) -> None:
        with self._changing:
            self._models.find_named(name)
            named = {other: entry for other, entry in self._models.named.items() if other != name}
            self._models = replace(self._models, named=named)
        log.info("unloaded the adapter %r", name)

    def kept(self) -> list[KeptAdapter]:
        named = self._models.named
        return [KeptAdapter(name, one.info.source, one.digest) for name, one in named.items() if one.info]

    def take_over(self, predecessor: Predecessor) -> None:
        """Load the adapters that were served before a reload. Raises if one is no longer what it was."""
        self.last_version = predecessor.last_adapter_version
        for name, source, digest in predecessor.adapters:
            try:
                self.load(name, source)
                if self._models.named[name].digest != digest:
                    raise LoadError("its files have changed since it was loaded")
            except LoadError as error:
                raise LoadError(
                    f"the adapter {name!r} cannot be kept, so load or unload it: {error}"
                ) from None

    def allowed_source(self, source: str, is_rollout: bool = False) -> str:
        """Resolve a caller's source to a folder or hub id within --adapter-root, following symlinks.

        A rollout's adapter comes without a key, and must be within --rollouts instead.
        """
        check_size("source", len(source.encode()), _MAX_SOURCE_BYTES, "bytes")
        if not source or "\0" in source:
            raise InvalidRequestError("source", "must be a folder or a hub id")
        allowed, flag = self._config.adapter_root, "--adapter-root"
        if is_rollout:
            assert self._config.rollouts
            allowed, flag = [str(Path(self._config.rollouts).expanduser().absolute())], "--rollouts"
        roots = [
            Path(root_name).expanduser().resolve()
            for root_name in allowed
            if not root_name.startswith(HUB_PREFIX)
        ]

        def inside(path: Path) -> bool:
            return any(path.resolve().is_relative_to(root) for root in roots)

        candidates = [path.resolve() for path in (root / source for root in roots) if inside(path)]
        for folder in filter(Path.is_dir, candidates):
            # Parent folders count too, because a checkpoint's tokenizer may be read from one.
            read = chain(folder.rglob("*"), *map(readable_paths, [folder, *run_folders(folder)]))
            if not all(map(inside, read)):
                raise ForbiddenError(f"{source!r} would be read from outside every {flag}")
            return str(folder)
        owner, _, repository = source.partition("/")
        # Refuse a hub id that is also a local folder, since loading would read the folder.
        is_hub_id = repository and "/" not in repository and not Path(source).exists()
        if is_hub_id and HUB_PREFIX + owner in allowed:
            return source
        if candidates:
            raise InvalidRequestError("source", f"{source!r} is not a folder in any {flag}")
        raise ForbiddenError(f"{source!r} is outside the places that {flag} allows")


@dataclass(frozen=True)
class Deployment:
    """A model that is ready to serve."""

    adapter_registry: AdapterRegistry
    backend: Backend
    info: ModelInfo
    successor_config: Callable[[str], Config]  # for a reload from a caller's source
    changes: Sequence[str]  # after a reload, what differs from the old model beside the weights
