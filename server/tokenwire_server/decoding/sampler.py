"""The sampler's state for one request: its penalties, its grammar and its own random numbers."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import InvalidRequestError, NonFiniteLogitsError, RequestError
from tokenwire_server.api.request import Sampling, TokenRules
from tokenwire_server.decoding.history_rules import HistoryRules, bias_arrays
from tokenwire_server.decoding.sampler_io import (
    GREEDY_BELOW,
    NO_AMOUNTS,
    NO_IDS,
    Ids,
    SamplerInput,
    SamplerOutput,
    settings_of,
)
from tokenwire_server.prompts.vocabulary import Vocabulary

_UNIFORMS_AT_ONCE = 64


class Guide(Protocol):
    """One reply's state in a grammar, which gives the mask for the next token."""

    @property
    def is_slow(self) -> bool: ...

    def allowed(self) -> NDArray[np.bool_] | None: ...

    def advance(self, token_id: int) -> None: ...

    def dead_end(self) -> Exception: ...

    def fork(self) -> Self:
        """A copy that can follow draft tokens, and leaves this one where it is."""


def ending_ids(sampling: Sampling, vocabulary: Vocabulary) -> frozenset[int]:
    return frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else vocabulary.end_ids)


class _Uniforms:
    """A seed's random numbers, by position in the reply."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.Generator(np.random.PCG64(seed % 2**64))
        self._values: list[float] = []

    def at(self, position: int) -> float:
        while position >= len(self._values):  # in bulk, since a call costs as much as dozens of numbers
            self._values += self._generator.random(_UNIFORMS_AT_ONCE).tolist()
        return self._values[position]


class Sampler:
    """One request's sampling state: its RNG, its penalty counts and its grammar.

    Each token uses exactly one random number.
    """

    def __init__(
        self,
        sampling: Sampling,
        seed: int,
        history: Sequence[int],
        vocabulary: Vocabulary,
        rules: TokenRules,
        guide: Guide | None = None,
        top_logprobs: int | None = None,
        prompt_ids: Sequence[int] = (),
        token_limit: int | None = None,
        processed_logprobs: bool = False,
    ) -> None:
        """`history` is what the reply continues: the prompt, or an encoder-decoder model's start token."""
        self.size = vocabulary.size
        self.settings = settings_of(sampling, 0.0)
        self._top_logprobs = top_logprobs
        self._processed_logprobs = processed_logprobs and top_logprobs is not None
        self._sampling = sampling
        self._guide = guide
        self._vocabulary = vocabulary
        self._uniforms = None if sampling.temperature < GREEDY_BELOW else _Uniforms(seed)
        self.sampled = 0
        # By position in the reply. As in transformers, `first` comes only straight after a lone start token.
        self._forced = {0: rules.first} if rules.first is not None and len(history) == 1 else {}
        self._not_first = np.array([i for i in rules.not_first if i in vocabulary], np.int64)
        self._not_first_at = len(self._forced) if self._not_first.size else -1
        if token_limit and rules.last is not None and not sampling.ignore_eos:
            self._forced[token_limit - 1] = rules.last
        self._edits_until = max(sampling.min_new_tokens, self._not_first_at + 1)
        self._history_rules = HistoryRules.of(sampling, rules, history, prompt_ids)
        self._barred = np.array([*vocabulary.gaps, *(i for i in rules.never if i in vocabulary)], np.int64)
        self._counts: Counter[int] = Counter()
        self._seen = NO_IDS if sampling.repetition_penalty == 1 else np.unique(np.array(history, np.int64))
        self._biases = bias_arrays(sampling.logit_bias)
        self._barred_early = np.append(self._barred, np.fromiter(ending_ids(sampling, vocabulary), np.int64))
        self._has_penalties = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        self._always_edits = bool(
            self._has_penalties
            or self._history_rules
            or sampling.logit_bias
            or self._barred.size
            or top_logprobs is not None
        )

    @property
    def edits_logits(self) -> bool:
        """Whether the next token needs `next_input`. If not, `settings` and a uniform are enough."""
        return (
            self._always_edits
            or self.sampled in self._forced
            or self.sampled < self._edits_until
            or (self._guide is not None and self._guide.allowed() is not None)
        )

    def uniform(self, ahead: int = 0) -> float:
        """The random number of the next token, or of a later one."""
        return self._uniforms.at(self.sampled + ahead) if self._uniforms else 0.0

    def fork(self, guide: Guide | None = None) -> Self:
        """A copy for one beam or for a draft, which follows `guide`."""
        other = copy.copy(self)
        other._counts, other._guide = self._counts.copy(), guide
        return other

    def inputs_along(self, draft: Sequence[int]) -> list[SamplerInput | None]:
        """The inputs for the next token, and for the one after each draft token, if that were accepted.

        An entry is None where `settings` and a uniform are enough. The list ends early at a draft token that
        the grammar forbids, or after which it fails: no later row could be used.
        """
        inputs = [self.next_input() if self.edits_logits else None]
        if not draft:
            return inputs
        if not (self._guide or inputs[0] or self._forced):
            return inputs * (1 + len(draft))
        ahead = self.fork(self._guide and self._guide.fork())
        for token_id in draft:
            if (last := inputs[-1]) and last.allowed is not None and not last.allowed[token_id]:
                break
            try:
                ahead.advance(SamplerOutput(token_id))
                inputs.append(ahead.next_input() if ahead.edits_logits else None)
            except RequestError:  # the reply fails only if it really gets here, in a later step
                break
        return inputs

    def next_input(self) -> SamplerInput:
        """The input for sampling the next token. It is idempotent, so a failed step can be repeated."""
        sampling = self._sampling
        counted, deductions = NO_IDS, NO_AMOUNTS
        if sampling.presence_penalty or sampling.frequency_penalty:
            counted = np.fromiter(self._counts, np.int64)
            counts = np.fromiter(self._counts.values(), np.float32)
            deductions = sampling.presence_penalty + sampling.frequency_penalty * counts
        biased, biases = self._history_rules.biases(self.size) if self._history_rules else self._biases
        forced = self._forced.get(self.sampled)
        return SamplerInput(
            size=self._vocabulary.size,
            gaps=self._vocabulary.gaps,
            biased=biased,
            biases=biases,
            repeated=self._seen,
            counted=counted,
            deductions=deductions,
            barred=self._barred_next(),
            allowed=self._guide.allowed() if self._guide and forced is None else None,
            sampling=sampling,
            uniform=self.uniform(),
            forced=forced,
            top_logprobs=self._top_logprobs,
            processed_logprobs=self._processed_logprobs,
        )

    def _barred_next(self) -> Ids:
        barred = self._barred_early if self.sampled < self._sampling.min_new_tokens else self._barred
        if self.sampled == self._not_first_at:
            barred = np.append(barred, self._not_first)
        if self._history_rules:
            barred = np.union1d(barred, self._history_rules.barred())
            if barred.size == self.size:
                raise InvalidRequestError("sampling.no_repeat_ngram_size", "leaves no token to pick")
        return barred

    def advance(self, output: SamplerOutput) -> int:
        """Update the state with the token that was sampled from `next_input`, on the host or a device."""
        token_id = output.token_id
        if not output.finite:
            raise NonFiniteLogitsError
        if self._guide and self.sampled not in self._forced:
            if not output.possible:
                raise self._guide.dead_end()
            self._guide.advance(token_id)
        if self._has_penalties:
            if self._sampling.repetition_penalty != 1 and token_id not in self._counts:
                self._seen = np.append(self._seen, token_id)
            self._counts[token_id] += 1
        if self._history_rules:
            self._history_rules = self._history_rules.after(token_id)
        self.sampled += 1
        return token_id
