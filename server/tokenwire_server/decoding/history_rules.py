"""The logit rules that look back at the tokens so far: biased or bad phrases, and repeated n-grams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.request import Sampling, TokenRules
from tokenwire_server.decoding.sampler_io import NO_IDS, Ids


@dataclass(frozen=True, slots=True)
class HistoryRules:
    """The rules at one point of a reply. It is immutable, so beams can share it."""

    sampling: Sampling
    rules: TokenRules
    history: Ids
    prompt: Ids
    phrase_lengths: Sequence[int]  # of the keys of `rules.biases_after`

    @classmethod
    def of(
        cls, sampling: Sampling, rules: TokenRules, history: Sequence[int], prompt_ids: Sequence[int]
    ) -> Self | None:
        """None if no such rule is on."""
        if not (sampling.no_repeat_ngram_size or rules.no_prompt_ngram_size or rules.biases_after):
            return None
        lengths = sorted({*map(len, rules.biases_after)})
        return cls(sampling, rules, np.array(history, np.int64), np.array(prompt_ids, np.int64), lengths)

    def after(self, token_id: int) -> Self:
        return replace(self, history=np.append(self.history, token_id))

    def biases(self, size: int) -> tuple[Ids, NDArray[np.float32]]:
        """The next token's biases, the request's included. Ids from `size` up have no logit to add to."""
        biases = dict(self.sampling.logit_bias)
        for length in self.phrase_lengths:
            if (tail := self._tail(length)) is not None:
                for token_id, bias in self.rules.biases_after.get(tuple(tail), {}).items():
                    if token_id < size:
                        biases[token_id] = biases.get(token_id, 0.0) + bias
        return bias_arrays(biases)

    def barred(self) -> Ids:
        return np.append(
            self._completing(self.sampling.no_repeat_ngram_size, self.history),
            self._completing(self.rules.no_prompt_ngram_size, self.prompt),
        )

    def _completing(self, ngram_size: int, tokens: Ids) -> Ids:
        """The ids that would complete an n-gram which `tokens` holds."""
        if not 0 < ngram_size <= tokens.size or (tail := self._tail(ngram_size - 1)) is None:
            return NO_IDS
        starts = np.arange(tokens.size - len(tail))
        for offset, token_id in enumerate(tail):
            starts = starts[tokens[starts + offset] == token_id]
        return np.unique(tokens[starts + len(tail)])

    def _tail(self, length: int) -> list[int] | None:
        return self.history[self.history.size - length :].tolist() if length <= self.history.size else None


def bias_arrays(biases: Mapping[int, float]) -> tuple[Ids, NDArray[np.float32]]:
    return np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
