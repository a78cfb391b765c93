"""One pick as plain data, so that a runner can make a whole batch of them on its device."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.request import Sampling

Ids = NDArray[np.int64]

# Dividing by less would overflow, and could not give another token anyway.
GREEDY_BELOW = 1e-5
# A running sum is slow, so a long one is taken over chunks of this many, and then within one.
CHUNK = 512
BELOW_ONE = 1 - 2**-53


@dataclass(slots=True)
class SamplerInput:
    """The changes to the logits, in the order in which they apply, and then how to choose."""

    size: int  # of the vocabulary; later rows of the model are no tokens
    gaps: Ids  # and nor are these
    biased: Ids
    biases: NDArray[np.float32]
    repeated: Ids
    counted: Ids
    deductions: NDArray[np.float32]
    barred: Ids
    allowed: NDArray[np.bool_] | None  # by a grammar
    sampling: Sampling
    uniform: float  # the random number
    forced: int | None
    top_logprobs: int | None = None

    @property
    def greedy(self) -> bool:
        return self.sampling.temperature < GREEDY_BELOW


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    token_id: int
    finite: bool = True  # whether the logits were
    possible: bool = True  # whether any token was left
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()
