"""The sampler's input and output as plain data, so that a runner can sample a whole batch on its device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.request import SAMPLING_TYPES, WARPERS, Sampling

Ids = NDArray[np.int64]
Logits = NDArray[np.float32]
TopLogprobs = tuple[tuple[int, float], ...]  # token ids and their logprobs, likeliest first

# A lower temperature is greedy: dividing by it would overflow, and could not give another token anyway.
GREEDY_BELOW = 1e-5
# A cumulative sum is slow, so a long one is taken over chunks of this size, and then within one chunk.
CHUNK = 512
BELOW_ONE = 1 - 2**-53
NO_IDS, NO_AMOUNTS = np.empty(0, np.int64), np.empty(0, np.float32)
# The columns of a row of settings: all that sampling needs once the logits have been edited.
SETTINGS = (*WARPERS, "uniform")
UNWARPED = Sampling(temperature=1, top_k=0)


def settings_of(sampling: Sampling, uniform: float) -> list[float]:
    return [*(getattr(sampling, name) for name in WARPERS), uniform]


@lru_cache(maxsize=1024)
def _sampling_of(*values: float) -> Sampling:
    return Sampling(
        **{name: SAMPLING_TYPES[name](value) for name, value in zip(WARPERS, values, strict=True)}
    )


@dataclass(slots=True)
class SamplerInput:
    """All that sampling one token needs: the edits to the logits, in order, and then the parameters."""

    size: int  # the vocabulary's size; logits beyond it are padding
    gaps: Ids  # rows that no token stands for; never sampled
    biased: Ids  # logit_bias adds `biases` to these
    biases: NDArray[np.float32]
    repeated: Ids  # the repetition penalty applies to these
    counted: Ids  # the presence and frequency penalties subtract `deductions` from these
    deductions: NDArray[np.float32]
    barred: Ids  # set to -inf
    allowed: NDArray[np.bool_] | None  # a grammar's token mask
    sampling: Sampling
    uniform: float  # a random number in [0, 1)
    forced: int | None
    top_logprobs: int | None = None
    processed_logprobs: bool = False

    @property
    def greedy(self) -> bool:
        return self.sampling.temperature < GREEDY_BELOW

    @property
    def warpers(self) -> Sampling:
        """What shapes the processed logprobs. As in `generate`'s scores, greedy decoding warps nothing."""
        return UNWARPED if self.greedy else self.sampling


@dataclass(frozen=True, slots=True)
class Draws:
    """A step's sampling metadata: the settings of each row of logits. A row with edits overrides them."""

    size: int  # the vocabulary's
    settings: NDArray[np.float64]  # [rows of logits, SETTINGS]
    # The draft token of each row that has one. Such a row is of use only if the row before draws that token.
    guesses: Mapping[int, int] = field(default_factory=dict)

    def of_row(self, row: int) -> tuple[Sampling, float]:
        """The row's parameters, and its random number."""
        *parameters, uniform = self.settings[row].tolist()
        return _sampling_of(*parameters), uniform

    def input_of(self, row: int) -> SamplerInput:
        edits = NO_IDS, NO_IDS, NO_AMOUNTS, NO_IDS, NO_IDS, NO_AMOUNTS, NO_IDS
        return SamplerInput(self.size, *edits, None, *self.of_row(row), None)


class SamplerOutput(NamedTuple):
    token_id: int
    finite: bool = True  # whether the logits were finite
    possible: bool = True  # whether the mask left any token
    logprob: float = 0.0
    top: TopLogprobs = ()
