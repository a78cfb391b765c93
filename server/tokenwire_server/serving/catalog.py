"""The registry of named adapters, which a request chooses from with its `adapter` field."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from tokenwire_server.api.errors import ForbiddenError, InvalidRequestError, NoRoomError, NotFoundError
from tokenwire_server.api.limits import MAX_LABEL_BYTES, check_size
from tokenwire_server.api.reply import AdapterInfo
from tokenwire_server.config import values
from tokenwire_server.config.settings import HUB_PREFIX, Config
from tokenwire_server.models.parents import readable_paths, run_folders
from tokenwire_server.serving.preparer import RequestPreparer

log = logging.getLogger(__name__)

BASE = "@base"  # asks for the base alone; no adapter's name can hold an @
SERVED_VERSION = 1  # of the adapter that is the served model, if there is one; named adapters follow
_MAX_SOURCE_BYTES = 1024
_MAX_LISTED_CHARACTERS = 2000  # an error has to fit in gRPC metadata


@dataclass(frozen=True)
class Entry:
    preparer: RequestPreparer
    info: AdapterInfo


class Catalog:
    """The request preparers of the served model and of each named adapter.

    Readers take no lock: a change swaps in a new dict, and a request keeps the entry that it found.
    """

    def __init__(
        self,
        served: RequestPreparer,
        read: Callable[[str, str, int], Entry],
        config: Config,
        base: RequestPreparer | str = "",
    ) -> None:
        """`read` loads an adapter from a name, a source and a version, or raises a LoadError.

        `base` serves the base alone, or says why nothing can.
        """
        self._served = served
        self._base = base
        self._read = read
        self._config = config
        self._entries: dict[str, Entry] = {}
        self._versions = count(SERVED_VERSION + 1)
        self._changing = threading.Lock()

    def names(self) -> list[str]:
        return sorted(self._entries)

    def fingerprints(self) -> dict[str, str]:
        return {name: entry.preparer.fingerprint for name, entry in self._entries.items()}

    def adapters(self) -> list[AdapterInfo]:
        return sorted((entry.info for entry in self._entries.values()), key=lambda info: info.name)

    @property
    def base_fingerprint(self) -> str:
        return "" if isinstance(self._base, str) else self._base.fingerprint

    def preparer(self, name: str) -> RequestPreparer:
        if name == BASE:
            if isinstance(self._base, str):
                raise NotFoundError(f"the base cannot be asked for: {self._base}")
            return self._base
        return self._find(name).preparer if name else self._served

    def load(self, name: str, source: str) -> AdapterInfo:
        if not values.ADAPTER_NAME.fullmatch(name):
            raise InvalidRequestError("name", f"must be {values.ADAPTER_NAME_RULE}")
        with self._changing:
            limit = self._config.max_adapters
            if name not in self._entries and len(self._entries) >= limit:
                raise NoRoomError(f"the server holds {limit} adapters, which is its limit; unload one first")
            entry = self._read(name, source, next(self._versions))
            self._entries = {**self._entries, name: entry}
        log.info("loaded the adapter %r from %r as version %d", name, source, entry.info.version)
        return entry.info

    def unload(self, name: str) -> None:
        with self._changing:
            self._find(name)
            self._entries = {other: entry for other, entry in self._entries.items() if other != name}
        log.info("unloaded the adapter %r", name)

    def allowed_source(self, source: str) -> str:
        """Resolve a caller's source to a folder or hub id within --adapter-root, following symlinks."""
        check_size("source", len(source.encode()), _MAX_SOURCE_BYTES, "bytes")
        if not source or "\0" in source:
            raise InvalidRequestError("source", "must be a folder or a hub id")
        allowed = self._config.adapter_root
        roots = [
            Path(root_name).expanduser().resolve()
            for root_name in allowed
            if not root_name.startswith(HUB_PREFIX)
        ]

        def inside(path: Path) -> bool:
            return any(path.resolve().is_relative_to(root) for root in roots)

        candidates = [path.resolve() for path in (root / source for root in roots) if inside(path)]
        for folder in filter(Path.is_dir, candidates):
            # Its tokenizer may be above it.
            read = chain(folder.rglob("*"), *map(readable_paths, [folder, *run_folders(folder)]))
            if not all(map(inside, read)):
                raise ForbiddenError(f"{source!r} would be read from outside every --adapter-root")
            return str(folder)
        owner, _, repository = source.partition("/")
        # A folder of the same name would be read in place of the hub's.
        is_hub_id = repository and "/" not in repository and not Path(source).exists()
        if is_hub_id and HUB_PREFIX + owner in allowed:
            return source
        if candidates:
            raise InvalidRequestError("source", f"{source!r} is not a folder in any --adapter-root")
        raise ForbiddenError(f"{source!r} is outside the places that --adapter-root allows")

    def _find(self, name: str) -> Entry:
        check_size("adapter", len(name.encode()), MAX_LABEL_BYTES, "bytes")
        if (entry := self._entries.get(name)) is None:
            known = ", ".join(self.names()) or "none"
            if len(known) > _MAX_LISTED_CHARACTERS:
                known = f"{len(self._entries)} adapters, which GetModelInfo lists"
            raise NotFoundError(f"there is no adapter {name!r}; the server has {known}")
        return entry
