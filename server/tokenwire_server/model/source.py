"""Where saved files live: a local folder or the hub."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from transformers.utils.hub import cached_file

from tokenwire_server.errors import LoadError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Source:
    location: str
    revision: str | None = None
    _found: dict[str, str | None] = field(default_factory=dict, compare=False)

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """A name that can only be a path never causes a call to the hub."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path))
        if path.exists():
            raise LoadError(f"{name!r} is a file; give the folder that holds it")
        if not could_be_hub_id(name):
            raise LoadError(f"the folder {name!r} does not exist")
        source = cls(name, revision)
        try:
            if source.file("config.json", "adapter_config.json"):
                return source
            cause = "the hub cannot be reached and it is not in the local cache, or it is not a model"
        except OSError as error:
            cause = str(error).splitlines()[0]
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
                self._found[name] = cached_file(
                    self.location, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
                )
            if found := self._found[name]:
                return Path(found)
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


def could_be_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # "outputs/typo" has the form of a hub id, but beside a folder called "outputs" it is a path.
    return "/" not in name or not Path(name).parent.is_dir()
