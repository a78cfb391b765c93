"""A local folder or a hub repository, and the files in it."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.files import formats
from tokenwire_server.models.files.hub import HubRepository, NoSuchModelError, could_be_hub_id

COMPILED = "_orig_mod."  # torch.compile puts it in the tensor names of what it wraps
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Optional files that may change the answers. They are settled before any weights are fetched, so that a cache
# with weights is whole. A cache that was filled otherwise has to know only of those that are then read.
_OPTIONAL_FILES = (
    ADAPTER_CONFIG,
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    *TOKENIZER_FILES,
    "modules.json",
)


@dataclass(frozen=True)
class Source:
    """A place with saved files. `location` is a path or a hub id.

    It reads each small file once, so an adapter that is loaded later meets the base as it was at start-up.
    """

    location: str
    revision: str | None = None
    hub: HubRepository | None = field(default=None, compare=False)  # None for a folder
    _contents: dict[str, bytes | None] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """Open the folder or hub id. A name that can only be a path never causes a call to the hub."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path))
        if path.exists():
            raise LoadError(formats.of_file(path) or f"{name!r} is a file; give the folder that holds it")
        if not could_be_hub_id(name):
            raise NoSuchModelError(f"the folder {name!r} does not exist{formats.hint_from_name(name)}")
        source = cls(name, revision, HubRepository(name, revision, (*WEIGHT_FILES, *ADAPTER_WEIGHT_FILES)))
        if not source.file("config.json", ADAPTER_CONFIG):
            cause = "is not in the local cache" if source.cache_only else "has no config.json on the hub"
            raise NoSuchModelError(f"{name!r} is not a folder, and {cause}{formats.hint_from_name(name)}")
        with ThreadPoolExecutor(len(_OPTIONAL_FILES)) as pool:
            list(pool.map(source.spare_file, _OPTIONAL_FILES))
        return source

    @property
    def folder(self) -> Path | None:
        """The local folder; None for a hub repository."""
        return None if self.hub else Path(self.location)

    @property
    def cache_only(self) -> bool:
        return bool(self.hub and self.hub.cache_only)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained` reads the same files."""
        if not self.hub:
            return {"revision": None, "local_files_only": False}
        return {"revision": self.hub.revision, "local_files_only": self.hub.is_unavailable()}

    def file(self, *names: str) -> Path | None:
        """The first of these files that exists, downloaded if need be."""
        if self.hub:
            return next(filter(None, map(self.hub.file, names)), None)
        return next(filter(Path.is_file, (Path(self.location, name) for name in names)), None)

    def spare_file(self, name: str) -> Path | None:
        """Like `file`, but a failing hub does not stop a cached model for the sake of it."""
        return self.hub.spare_file(name) if self.hub else self.file(name)

    def read(self, name: str) -> bytes | None:
        """A small file's contents, or None if there is no such file."""
        if name not in self._contents:
            path = self.file(name)
            self._contents[name] = path.read_bytes() if path else None
        return self._contents[name]

    def read_spare(self, name: str) -> bytes | None:
        """Like `read`, for a file that `spare_file` may do without."""
        return self.read(name) if self.folder or self.spare_file(name) else None

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        contents = self.read(name)
        try:
            return {} if contents is None else dict(json.loads(contents))
        except (ValueError, TypeError) as error:
            raise LoadError(f"{name} of {self.location!r} is not a JSON object: {error}") from None

    def has_model(self) -> bool:
        return bool(self.file("config.json") and self.file(*WEIGHT_FILES))

    def model_folder(self) -> Path:
        """A local folder that holds the whole model."""
        if not self.hub:
            return Path(self.location)
        is_safetensors = "safetensors" in str(self.file(*WEIGHT_FILES))
        return self.hub.folder(
            ["*.json", "*.py", "*.safetensors" if is_safetensors else "pytorch_model*.bin"]
        )
