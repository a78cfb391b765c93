"""Fetches a hub repository's files, and tells a file that is absent from a hub that is failing.

Only a 404 means absent. Otherwise a replica that met one bad answer would serve without the adapter, the
template or the end tokens that the others have.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenwire_server.api.errors import LoadError, tells_of_full_disk

log = logging.getLogger(__name__)


class NoSuchModelError(LoadError):
    """A name is neither a folder nor a model that the hub knows."""


class HubRepository:
    """One revision of a hub repository.

    If the hub is out of reach or denies access, a cache that has one of the `weight_files` stands in for it.
    A hub that is throttling or failing may serve a file on the next try, so then the cache answers only for
    the files that it knows of.
    """

    def __init__(self, name: str, revision: str | None, weight_files: Iterable[str]) -> None:
        self._name = name
        self._revision = revision
        self._weight_files = tuple(weight_files)
        self._files: dict[str, Path | None] = {}  # each look-up is a request
        self._was_failing = False
        self._commit: str | None = None  # set if the hub has just said that the cached revision is current
        self.cache_only = bool(constants.HF_HUB_OFFLINE)
        if not self.cache_only and self._has_weights() and (error := self._probe()):
            if _is_shut_out(error):
                log.warning("using only the cached files of %r: %s", name, _cause(error))
                self.cache_only = True
            else:
                log.warning("trying the cached files of %r first: %s", name, _cause(error))
                self._was_failing = True

    @property
    def revision(self) -> str | None:
        """Its commit, if the cache is known to be current. Cached files of a commit need no request."""
        return self._commit or self._revision

    def is_unavailable(self) -> bool:
        """Whether requests are pointless now. A hub that was failing is asked again, until it recovers."""
        self._was_failing = self._was_failing and self._probe() is not None
        return self.cache_only or self._was_failing

    def file(self, name: str) -> Path | None:
        if name not in self._files:
            self._files[name] = self._fetch(name)
        return self._files[name]

    def spare_file(self, name: str) -> Path | None:
        """A file that a model whose weights are cached can start without, if the hub fails to give it."""
        if self.is_unavailable():
            return self._cached_file(name)
        try:
            return self.file(name)
        except LoadError:
            if self._has_weights():
                return None
            raise

    def folder(self, patterns: list[str]) -> Path:
        """The cache's folder, with the files that match downloaded."""
        options: dict[str, Any] = {"revision": self.revision, "local_files_only": self.is_unavailable()}
        return Path(snapshot_download(self._name, allow_patterns=patterns, **options))

    def _fetch(self, name: str) -> Path | None:
        # The client would retry a failing hub for half a minute, even for a 404 that the cache has recorded.
        if self.cache_only or (self._cached(name) is not None and (self._commit or self.is_unavailable())):
            return self._cached_file(name)
        is_new = self._cached(name) is None
        try:
            # The client retries passing faults, and falls back to a cached copy.
            path = Path(hf_hub_download(self._name, name, revision=self.revision))
            if is_new and path.suffix in (".safetensors", ".bin"):  # a log has no progress bars
                log.info("downloaded %s of %r: %.0f MiB", name, self._name, path.stat().st_size / 2**20)
            return path
        except Exception as error:
            failure = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
            failure = failure or error
        if _is_absent(failure):
            return None
        # Some errors, such as a proxy's, skip that fallback. The cache also records the 404s it has seen.
        if self._cached(name) is not None:
            return self._cached_file(name)
        if tells_of_full_disk(failure):
            raise LoadError(
                f"cannot download {name} of {self._name!r}: the disk of {constants.HF_HUB_CACHE} is full; "
                "free some space, or set HF_HOME"
            )
        if type(failure) is RepositoryNotFoundError:
            raise NoSuchModelError(f"{self._name!r} is not a folder, and {_cause(failure)}")
        raise LoadError(
            f"cannot get {name} of {self._name!r}, and it is not in the local cache: {_cause(failure)}"
        )

    def _probe(self) -> Exception | None:
        try:
            found = get_hf_file_metadata(hf_hub_url(self._name, "config.json", revision=self._revision))
        except Exception as error:  # the HTTP client's own errors differ between versions
            return None if _is_absent(error) else error
        if (cached := self._cached_file("config.json")) and cached.parent.name == found.commit_hash:
            self._commit = found.commit_hash
        return None

    def _has_weights(self) -> bool:
        return any(map(self._cached_file, self._weight_files))

    def _cached_file(self, name: str) -> Path | None:
        return Path(cached) if isinstance(cached := self._cached(name), str) else None

    def _cached(self, name: str) -> object:
        """A path, a marker that the file is absent, or None if the cache does not know."""
        return try_to_load_from_cache(self._name, name, revision=self.revision)


def could_be_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # "outputs/typo" has the form of a hub id, but beside a folder called "outputs" it is a path.
    return "/" not in name or not Path(name).parent.is_dir()


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_absent(error: BaseException) -> bool:
    return _status(error) == 404 and not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)


def _is_shut_out(error: BaseException) -> bool:
    """No connection, or no access. To a token that cannot read it, a private model is a 404."""
    return _status(error) in (None, 401, 403, 404)


def _cause(error: BaseException) -> str:
    if isinstance(error, GatedRepoError):
        return "the model is gated; accept its terms on the hub, and set HF_TOKEN to that account's token"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such model; if it is private, set HF_TOKEN to a token that can read it"
    if isinstance(error, RevisionNotFoundError):
        return "the hub has no such revision"
    if status := _status(error):
        return f"the hub answered {status}" + ("; check HF_TOKEN" if status in (401, 403) else "")
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
