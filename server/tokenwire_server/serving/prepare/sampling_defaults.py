"""Fills in the sampling parameters that a request leaves unset: from the tables, then as `generate` does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError
from tokenwire_server.api.request import Sampling, TokenRules
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.sampler_io import GREEDY_BELOW

# A base model may never end a raw prompt's reply, and `generate`'s 20 tokens would cut nearly every one.
RAW_NEW_TOKENS = 512


class SamplingDefaults:
    """The defaults of one model or adapter. `saved` holds the parameters that its checkpoint sets."""

    def __init__(self, saved: Mapping[str, Any], rules: TokenRules, config: Config) -> None:
        defaults, fixed = config.defaults.sampling, config.fixed.sampling
        tables = {**defaults, **fixed}
        self._sources = {"the checkpoint": saved, "[defaults]": defaults, "[fixed]": fixed}
        self._rules, self._fixed = rules, fixed
        self._chosen = {*saved, *tables}
        self.sampling = Sampling().overlaid(saved).overlaid(defaults).overlaid(fixed)
        if tables.get("temperature", 0) >= GREEDY_BELOW:
            # A table that samples stands for `generate(do_sample=True)`, so no API default replaces top-k.
            self._chosen.add("top_k")
            self.sampling = replace(self.sampling, num_beams=tables.get("num_beams", 1))

    def described(self) -> str:
        manner = "sampling" if self.sampling.temperature >= GREEDY_BELOW else "greedy decoding"
        groups = [
            f"{', '.join(f'{name} {value!r:.80}' for name, value in values.items())} from {source}"
            for source, values in self._sources.items()
            if values
        ]
        return "; ".join([f"{'beam search' if self.sampling.num_beams > 1 else manner} by default", *groups])

    def under(self, requested: Mapping[str, Any], api_defaults: Mapping[str, Any]) -> Sampling:
        unset = {name: value for name, value in api_defaults.items() if name not in self._chosen}
        return self.sampling.overlaid({**unset, **requested})

    def reserve(self, sampling: Sampling, is_chat: bool, context: int) -> int:
        """The tokens of the context that truncation keeps free for the reply."""
        if sampling.max_new_tokens:
            return sampling.max_new_tokens
        total = min(context, self._rules.max_length or context)
        wanted = max(RAW_NEW_TOKENS, total // 8) if is_chat else RAW_NEW_TOKENS
        return context - total + max(min(wanted, total // 2), sampling.min_new_tokens)

    def with_lengths(
        self, sampling: Sampling, requested: Mapping[str, Any], is_chat: bool, counted: int
    ) -> Sampling:
        """Settle the reply's length limits. `max_length` and `min_length` include `counted` tokens."""
        most, least = sampling.max_new_tokens, sampling.min_new_tokens
        if most is None and (max_length := self._rules.max_length):
            if (most := max_length - counted) < 1:
                raise ContextLengthError(
                    "sampling.max_new_tokens",
                    f"must be set: the prompt has {counted} tokens, and the checkpoint's max_length "
                    f"of {max_length} leaves no room for a reply",
                )
        elif most is None and not is_chat:
            most = max(RAW_NEW_TOKENS, least)
        if "min_new_tokens" not in requested:
            if "min_new_tokens" not in self._chosen:
                least = max(0, self._rules.min_length - counted)
            least = min(least, most or least)
        return replace(sampling, max_new_tokens=most, min_new_tokens=least)

    def with_beams(self, sampling: Sampling, requested: Mapping[str, Any], grammar_field: str) -> Sampling:
        """Turn default beams off for a request that samples or is constrained. Refuse explicit beams."""
        if sampling.num_beams == 1:
            return sampling
        conflicts = {
            "a temperature above 0": sampling.temperature >= GREEDY_BELOW,
            "max_reasoning_tokens": sampling.max_reasoning_tokens is not None,
            grammar_field: bool(grammar_field),
        }
        conflict = next((name for name, found in conflicts.items() if found), None)
        if conflict and ("num_beams" in requested or "num_beams" in self._fixed):
            raise InvalidRequestError("sampling.num_beams", f"must be 1 with {conflict}")
        return replace(sampling, num_beams=1) if conflict else sampling
