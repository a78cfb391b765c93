"""Keeps a file of results to one version of the model, and of each adapter."""

from collections.abc import Mapping
from typing import Any

from tokenwire import ModelInfo
from tokenwire._cli import terminal


class WeightsChangedError(ValueError):
    """The server's weights are not those that gave the earlier results."""


class Weights:
    """The fingerprints that a run's results have, by adapter. The served model is under the empty name."""

    def __init__(self, info: ModelInfo) -> None:
        self._served = {"": info.fingerprint, **dict.fromkeys(info.adapters, ""), **info.adapter_fingerprints}
        self._used: dict[str, str] = {}
        self._has_warned = False

    def check_stored(self, adapter: str, result: Mapping[str, Any]) -> None:
        """Compares a result that is already in the file with what the server has now."""
        if isinstance(summary := result.get("summary"), dict):
            stored = str(summary.get("fingerprint") or "")
            self._compare(adapter, stored, self._served.get(adapter, stored))
            self._used[adapter] = stored or self._used.get(adapter, "")

    def check_new(self, adapter: str, fingerprint: str) -> None:
        """Compares a reply with the earlier ones, since a restart or a load can come during a run."""
        earlier = self._used.get(adapter, fingerprint)
        self._compare(adapter, earlier, fingerprint)
        self._used[adapter] = earlier or fingerprint

    def _compare(self, adapter: str, then: str, now: str) -> None:
        if then == now:
            return
        subject = f"the adapter {adapter!r}" if adapter else "the model"
        if then and now:
            raise WeightsChangedError(
                f"was made with other weights (the fingerprint of {subject} was {then} and is {now})"
            )
        if not self._has_warned:
            self._has_warned = True
            lacks = "the server gives" if then else "the earlier results have"
            terminal.note(f"{lacks} no fingerprint, so a change to the weights of {subject} would go unseen")
