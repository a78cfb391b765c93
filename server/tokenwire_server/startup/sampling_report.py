"""Says which sampling defaults are in force, where each comes from, and what `generate` would do instead."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tokenwire_server.api.request import Sampling
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.sampler_io import GREEDY_BELOW
from tokenwire_server.models.generation_settings import sampling_values
from tokenwire_server.models.metadata import GenerationMetadata

log = logging.getLogger(__name__)

_BUILT_IN = asdict(Sampling())
_ALWAYS_SHOWN = ("max_new_tokens", "temperature", "top_k", "top_p")
_FILTERS = ("top_k", "top_p", "min_p", "typical_p")  # without effect when greedy
_ADJUSTMENTS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_new_tokens")
_ADDITIVE = ("stop", "stop_token_ids", "logit_bias")  # each source adds to these
_GENERATE_NEW_TOKENS = 20


class SamplingReport:
    """The sampling defaults of one model or adapter.

    `loaded` is the generation config that transformers loads with the weights. It is all that `generate`
    sees, since peft does not read an adapter's.
    """

    def __init__(self, generation: GenerationMetadata, loaded: Mapping[str, Any], config: Config) -> None:
        self._generation, self._loaded, self._config = generation, loaded, config
        self._chosen = {**config.defaults.sampling, **config.fixed.sampling}
        self._saved = sampling_values(generation.settings, config.sampling_defaults)
        self._ours = _BUILT_IN | self._saved | self._chosen
        self._theirs = _BUILT_IN | sampling_values(loaded, "transformers")

    def lines(self) -> list[str]:
        return [line for line in (self._in_force(), self._difference(), self._length_difference()) if line]

    def log(self, subject: str) -> None:
        log.info("%s: %s", subject, self._in_force())
        if difference := self._difference():
            intended = self._chosen.keys() >= set(self._differing(self._ours))
            log.log(logging.INFO if intended else logging.WARNING, "%s: %s", subject, difference)
        if difference := self._length_difference():
            log.info("%s: %s", subject, difference)

    def _in_force(self) -> str:
        config = self._config
        entries = [
            *(("built in", name, _BUILT_IN[name]) for name in _ALWAYS_SHOWN),
            *((self._origin(name), name, value) for name, value in self._saved.items()),
            *(("[defaults]", name, value) for name, value in config.defaults.sampling.items()),
            *(("[fixed]", name, value) for name, value in config.fixed.sampling.items()),
        ]
        last_source = {name: source for source, name, _ in entries}
        by_source = defaultdict(list)
        for source, name, value in entries:
            if name in _ADDITIVE or source == last_source[name]:
                by_source[source].append(_shown(name, value))
        groups = (f"{', '.join(values)} ({source})" for source, values in by_source.items())
        return f"sampling defaults: {'; '.join(groups)}"

    def _origin(self, name: str) -> str:
        """Where a value that replaces a built-in default comes from."""
        settings = self._generation.settings
        if name == "temperature" and self._saved[name] != settings.get(name):
            if settings.get("do_sample") is None:
                return "no do_sample, under --sampling-defaults transformers"
            return f"do_sample {str(settings['do_sample']).lower()} in {self._origin('do_sample')}"
        location = self._generation.origins.settings.get("stop_strings" if name == "stop" else name)
        # Old checkpoints have these in config.json, from which transformers takes them.
        return f"{location}/generation_config.json" if location else "config.json"

    def _differing(self, ours: Mapping[str, Any]) -> list[str]:
        theirs = self._theirs
        greedy = [_is_greedy(values["temperature"]) for values in (ours, theirs)]
        names = [] if all(greedy) else ["temperature"] if any(greedy) else ["temperature", *_FILTERS]
        return [name for name in (*names, *_ADJUSTMENTS) if ours[name] != theirs[name]]

    def _difference(self) -> str | None:
        if not (names := self._differing(self._ours)):
            return None
        theirs, ours = (", ".join(_shown(n, side[n]) for n in names) for side in (self._theirs, self._ours))
        text = f"transformers' generate would use {theirs}, where this server uses {ours}"
        with_flag = _BUILT_IN | sampling_values(self._generation.settings, "transformers") | self._chosen
        if not self._differing(with_flag):
            return f"{text}; --sampling-defaults transformers makes them agree"
        if any(with_flag[name] != self._theirs[name] and name not in self._chosen for name in names):
            return f"{text}; generate reads only the generation config that is saved with the weights"
        return text

    def _length_difference(self) -> str | None:
        ours, theirs = self._ours["max_new_tokens"], self._loaded.get("max_new_tokens")
        if theirs is None and (total := self._loaded.get("max_length")) is not None:
            limit = f"{total} tokens in all"
        elif (theirs := theirs or _GENERATE_NEW_TOKENS) != ours:
            limit = f"{theirs} new tokens"
        else:
            return None
        return f"without max_new_tokens, generate would stop at {limit}, and this server at {ours} new tokens"


def _is_greedy(temperature: object) -> bool:
    # `loaded` is not validated where a nearer file overrides it.
    return isinstance(temperature, int | float) and temperature < GREEDY_BELOW


def _shown(name: str, value: object) -> str:
    return "greedy decoding" if name == "temperature" and _is_greedy(value) else f"{name} {value!r:.80}"
