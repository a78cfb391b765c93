"""A key file that is read again while the server runs, and may be caught in the middle of a write."""

import hashlib
import logging
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tokenwire_server.config import values

log = logging.getLogger(__name__)


def digest_of(key: str) -> bytes:
    """A key's SHA-256. Digests have one length, so comparing them does not leak the key's."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class _Reading(NamedTuple):
    text: str
    identity: tuple[Path, int]  # changes when the file is replaced by a rename or by Kubernetes' symlink swap


class WatchedKeyFile:
    """The keys of one file, each with a name that is safe to log, such as "api-2"."""

    def __init__(self, kind: str, first: values.KeyFile) -> None:
        self._kind, self._path = kind, Path(first.name).expanduser()
        self._numbers = count(1)
        self.keys: Sequence[str] = ()
        self.names: dict[bytes, str] = {}
        self._use(first.keys)
        # A pipe can be read only once, and an unlinked file is not for anyone to change.
        self._is_watched = self._path.is_file() and self._path.stat().st_nlink > 0
        self._identity = self._identify() if self._is_watched else None
        self._last: _Reading | None = None
        self._warning = ""

    def refresh(self, other_keys: Collection[str]) -> None:
        """Use the file's keys if it has held the same since the last call. This may block."""
        if not self._is_watched:
            return
        last, self._last = self._last, None
        try:
            self._last = reading = _Reading(values.file_text(str(self._path)), self._identify())
            if reading != last:
                return
            if (keys := values.keys_in(reading.text)) != self.keys:
                self._check(reading, keys, other_keys)
                self._use(keys)
                log.info(
                    "--%s-key-file has changed; its keys are %s", self._kind, ", ".join(self.names.values())
                )
            self._identity, self._warning = reading.identity, ""
        except (ValueError, OSError) as error:
            if str(error) != self._warning:
                self._warning = str(error)
                log.warning("keeping the old keys: --%s-key-file %s", self._kind, error)

    def _identify(self) -> tuple[Path, int]:
        return self._path.resolve(), self._path.stat().st_ino

    def _check(self, reading: _Reading, keys: Sequence[str], other_keys: Collection[str]) -> None:
        if set(keys) & set(other_keys):
            raise ValueError("shares a key with the other key file")
        # The start of a key would be a key that is easy to guess.
        unfinished = reading.text.rpartition("\n")[2].strip()
        if unfinished in keys and unfinished not in self.keys:
            is_cut = any(key.startswith(unfinished) for key in self.keys)
            if is_cut or reading.identity == self._identity:
                raise ValueError("may be half written; end its last key with a newline")

    def _use(self, keys: Sequence[str]) -> None:
        """A key keeps its name, and no name is given twice, since a prefix cache goes by that name."""
        self.names = {
            digest: self.names.get(digest) or f"{self._kind}-{next(self._numbers)}"
            for digest in map(digest_of, keys)
        }
        self.keys = keys
