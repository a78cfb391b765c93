"""Remembers start-up comparisons that the native runner has passed, so that a restart need not repeat one.

The runner is deterministic, so the same weights, settings, code and instruction set would pass again. A pass
is an empty file in the kernel cache, named after a digest of all those.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import tokenwire_server
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.runners.cpu import build

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "numpy")


def _version(library: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(library)
    return None


class PassedComparison:
    """The record of one comparison, which may not exist yet."""

    def __init__(self, checkpoint: Checkpoint, *runner_settings: object) -> None:
        metadata = checkpoint.metadata
        parts = (
            metadata.fingerprint,
            json.dumps(checkpoint.model_config.to_dict() | {"_name_or_path": ""}, default=str),
            checkpoint.spec,
            metadata.context_tokens,
            [_version(name) for name in _LIBRARIES],
            runner_settings,
        )
        digest = hashlib.sha256(repr(parts).encode())
        for source in sorted(Path(tokenwire_server.__file__).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        self._path = build.cache_folder() / "compared" / digest.hexdigest()
        self._knows_weights = bool(metadata.fingerprint)

    def exists(self) -> bool:
        return self._knows_weights and os.access(self._path, os.F_OK)

    def save(self) -> None:
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
        except OSError as error:
            log.info("the next start will compare again, as %s: %s", self._path.parent, error.strerror)
