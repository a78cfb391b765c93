"""Keeps a file of results to one version of the model and of each adapter, under one set of settings."""

from collections.abc import Mapping
from typing import Any

from tokenwire import ModelInfo


class ServerChangedError(ValueError):
    """The server would not answer as it did for the earlier results."""


class Fingerprints:
    """The fingerprints that a run's results have, by adapter. The served model is under the empty name."""

    def __init__(self, info: ModelInfo) -> None:
        self._served = {"": info.fingerprint, **info.adapter_fingerprints}
        if info.base_fingerprint:
            self._served["@base"] = info.base_fingerprint
        self._used: dict[str, str] = {}

    def check_stored(self, adapter: str, result: Mapping[str, Any]) -> None:
        """Compares a result that is already in the file with what the server has now."""
        if isinstance(summary := result.get("summary"), dict):
            stored = str(summary.get("fingerprint") or "")
            _compare(adapter, stored, self._served.get(adapter, stored))
            self._used[adapter] = stored

    def check_new(self, adapter: str, fingerprint: str) -> None:
        """Compares a reply with the earlier ones, since a restart or a load can come during a run."""
        _compare(adapter, self._used.get(adapter, ""), fingerprint)
        self._used[adapter] = fingerprint


def _compare(adapter: str, then: str, now: str) -> None:
    # A result of version 1 has no fingerprint, or only its first part, which covers samples of the weights.
    if then not in ("", now, now.partition("-")[0]):
        subject = f"the adapter {adapter!r}" if adapter else "the model"
        raise ServerChangedError(
            "was made with other weights, or another system prompt, template or default "
            f"(the fingerprint of {subject} was {then} and is {now})"
        )
