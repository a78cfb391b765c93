"""Where a checkpoint lives: a local folder or the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from transformers.utils.hub import cached_file

from tokenwire_server.errors import StartupError


@dataclass(frozen=True)
class Source:
    location: str
    revision: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """A name that can only be a path never causes a call to the hub."""
        path = Path(name).expanduser()
        if path.is_dir():
            if revision:
                raise StartupError(f"--revision is for hub models, and {name!r} is a local folder")
            return cls(str(path))
        if path.exists():
            raise StartupError(f"{name!r} is a file; give the folder that holds the model")
        if not _could_be_hub_id(name):
            raise StartupError(f"the folder {name!r} does not exist")
        return cls(name, revision)

    def file(self, name: str) -> Path | None:
        """The file on local disk, downloaded if need be, or None if the checkpoint has no such file."""
        found = cached_file(
            self.location, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(found) if found else None

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.file(name)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise StartupError(f"{name} of {self.location!r} is not a JSON object: {error}") from None


def _could_be_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # "outputs/typo" has the form of a hub id, but beside a folder called "outputs" it is a path.
    return "/" not in name or not Path(name).parent.is_dir()
