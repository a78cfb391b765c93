"""Where saved files live: a local folder or the hub."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenwire_server.api.errors import LoadError

log = logging.getLogger(__name__)

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(unsafe_hash=True)
class Source:
    location: str
    revision: str | None = None
    _found: dict[str, Path | None] = field(default_factory=dict, compare=False)
    _cut_off: bool = field(default=False, compare=False)

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """A name that can only be a path never causes a call to the hub."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path))
        if path.exists():
            raise LoadError(f"{name!r} is a file; give the folder that holds it")
        if not _could_be_hub_id(name):
            raise LoadError(f"the folder {name!r} does not exist")
        source = cls(name, revision)
        try:
            if source.file("config.json", "adapter_config.json"):
                return source
            cause = "it is no model there, or the hub cannot be reached and it is not in the local cache"
        except OSError as error:
            cause = " ".join(str(error).split())[:300]
        raise LoadError(f"{name!r} is not a folder, and was not found on the hub: {cause}")

    @property
    def folder(self) -> Path | None:
        """None for a hub model."""
        path = Path(self.location)
        return path if path.is_dir() else None

    def file(self, *names: str) -> Path | None:
        """The first of these files that exists, downloaded if need be."""
        for name in names:
            if name not in self._found:  # on the hub, each look-up is a request
                self._found[name] = self._fetch(name)
            if found := self._found[name]:
                return found
        return None

    def _fetch(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return Path(
                hf_hub_download(self.location, name, revision=self.revision, local_files_only=self._cut_off)
            )
        except LocalEntryNotFoundError as error:
            # A mirror's plain 404 arrives here too, and means only that there is no such file.
            response = getattr(error.__cause__, "response", None)
            if response is not None and response.status_code != 404:
                log.warning("the hub answered %d for %s of %r", response.status_code, name, self.location)
            elif response is None and not (self._cut_off or constants.HF_HUB_OFFLINE):
                log.warning("the hub cannot be reached; using only the cached files of %r", self.location)
                self._cut_off = True
        except EntryNotFoundError:
            pass
        return None

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.file(name)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise LoadError(f"{name} of {self.location!r} is not a JSON object: {error}") from None

    def has_model(self) -> bool:
        return bool(self.file("config.json") and self.file(*_WEIGHT_FILES))

    def model_folder(self) -> Path:
        """A local folder that holds the whole model."""
        weights = self.file(*_WEIGHT_FILES)
        patterns = [
            "*.json",
            "*.py",
            "*.safetensors" if "safetensors" in str(weights) else "pytorch_model*.bin",
        ]
        return self.folder or Path(
            snapshot_download(self.location, revision=self.revision, allow_patterns=patterns)
        )


def _could_be_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # "outputs/typo" has the form of a hub id, but beside a folder called "outputs" it is a path.
    return "/" not in name or not Path(name).parent.is_dir()
