"""The sampler: applies transformers' logits processors in their order, with one RNG for each request."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import NonFiniteLogitsError
from tokenwire_server.api.reply import TokenLogprob
from tokenwire_server.api.request import Sampling, TokenRules
from tokenwire_server.decoding.sampler_io import BELOW_ONE, CHUNK, SamplerInput, SamplerOutput
from tokenwire_server.prompts.vocabulary import Vocabulary

Logits = NDArray[np.float32]

_FIRST_FLOOR_FACTOR = 4
_NO_IDS, _NO_AMOUNTS = np.empty(0, np.int64), np.empty(0, np.float32)


class Guide(Protocol):
    """One reply's state in a grammar, which gives the mask for the next token."""

    def allowed(self) -> NDArray[np.bool_]: ...

    def advance(self, token_id: int) -> None: ...

    def dead_end(self) -> Exception: ...


def ending_ids(sampling: Sampling, vocabulary: Vocabulary) -> frozenset[int]:
    return frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else vocabulary.end_ids)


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
    ) -> None:
        self._sampling = sampling
        self._guide = guide
        self._vocabulary = vocabulary
        self._random = np.random.Generator(np.random.PCG64(seed % 2**64))
        self._uniform = self._random.random()
        self._sampled = 0
        # As in transformers, a token is forced only straight after a lone start token.
        self._forced = rules.first if len(history) == 1 else None
        self._barred = np.array([*vocabulary.gaps, *(i for i in rules.never if i in vocabulary)], np.int64)
        self._counts: Counter[int] = Counter()
        self._seen = np.unique(np.array(history if sampling.repetition_penalty != 1 else (), np.int64))
        self._biased = np.array(list(sampling.logit_bias), np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._barred_early = np.append(self._barred, np.fromiter(ending_ids(sampling, vocabulary), np.int64))

    def next_input(self) -> SamplerInput:
        """The input for sampling the next token. It is idempotent, so a failed step can be repeated."""
        sampling = self._sampling
        counted, deductions = _NO_IDS, _NO_AMOUNTS
        if sampling.presence_penalty or sampling.frequency_penalty:
            counted = np.fromiter(self._counts, np.int64)
            counts = np.fromiter(self._counts.values(), np.float32)
            deductions = sampling.presence_penalty + sampling.frequency_penalty * counts
        return SamplerInput(
            size=self._vocabulary.size,
            gaps=self._vocabulary.gaps,
            biased=self._biased,
            biases=self._biases,
            repeated=self._seen,
            counted=counted,
            deductions=deductions,
            barred=self._barred_early if self._sampled < sampling.min_new_tokens else self._barred,
            allowed=self._guide.allowed() if self._guide and self._forced is None else None,
            sampling=sampling,
            uniform=self._uniform,
            forced=self._forced,
        )

    def sample(self, logits: Logits) -> int:
        return self.advance(choose(logits, self.next_input()))

    def advance(self, output: SamplerOutput) -> int:
        """Update the state with the token that was sampled from `next_input`, on the host or a device."""
        token_id = output.token_id
        if not output.finite:
            raise NonFiniteLogitsError
        if self._guide and self._forced is None:
            if not output.possible:
                raise self._guide.dead_end()
            self._guide.advance(token_id)
        if self._sampling.repetition_penalty != 1 and token_id not in self._counts:
            self._seen = np.append(self._seen, token_id)
        self._counts[token_id] += 1
        self._sampled += 1
        self._forced = None
        self._uniform = self._random.random()
        return token_id


def choose(logits: Logits, inputs: SamplerInput) -> SamplerOutput:
    """Sample one token from a row of logits, on the host."""
    check_finite(logits)
    if inputs.forced is not None:
        return SamplerOutput(inputs.forced)
    scores, token_ids = _processed(logits, inputs), None
    if (allowed := inputs.allowed) is not None:
        # Most masks allow nearly all tokens or nearly none. Top-k is slow over thousands of ties at -inf.
        if 2 * np.count_nonzero(allowed) < allowed.size:
            token_ids = np.flatnonzero(allowed)
            scores = scores.take(token_ids)
        else:
            scores[np.flatnonzero(~allowed)] = -np.inf
        if scores.max(initial=-np.inf) == -np.inf:
            return SamplerOutput(0, possible=False)
    if inputs.greedy:
        index = scores.argmax()
    else:
        indices, weights = candidates(scores, inputs.sampling)
        index = indices[_locate(weights, inputs.uniform)]
    return SamplerOutput(int(index if token_ids is None else token_ids[index]))


def _processed(logits: Logits, inputs: SamplerInput) -> Logits:
    scores = logits[: inputs.size].copy()
    if inputs.biased.size:
        scores[inputs.biased] += inputs.biases
    if inputs.repeated.size:
        seen, penalty = scores[inputs.repeated], inputs.sampling.repetition_penalty
        scores[inputs.repeated] = np.where(seen < 0, seen * penalty, seen / penalty)
    if inputs.counted.size:
        scores[inputs.counted] -= inputs.deductions
    if inputs.barred.size:
        scores[inputs.barred] = -np.inf
    return scores


def check_finite(logits: Logits) -> None:
    # NaN spreads to both, and neither needs a temporary array.
    if not (np.isfinite(logits.max()) and np.isfinite(logits.min())):
        raise NonFiniteLogitsError


def candidates(scores: Logits, sampling: Sampling) -> tuple[NDArray[np.intp], Logits]:
    """The ids that survive top-k, top-p and min-p, ascending, and their weights. The best weighs 1."""
    token_ids = None  # all of them
    if 0 < sampling.top_k < scores.size:
        token_ids = _top(scores, sampling.top_k)
        scores = scores[token_ids]
    weights = scores - scores.max()
    with np.errstate(over="ignore"):  # a huge gap becomes -inf, which is the right weight of 0
        weights /= np.float32(sampling.temperature)
    np.exp(weights, out=weights)
    kept = _nucleus(weights, sampling.top_p) if sampling.top_p < 1 else np.arange(weights.size)
    if kept.size < weights.size:
        weights = weights.take(kept)
    if sampling.min_p > 0:
        likely = weights >= sampling.min_p
        kept, weights = kept.compress(likely), weights.compress(likely)
    return kept if token_ids is None else token_ids[kept], weights


def _top(scores: Logits, count: int) -> NDArray[np.intp]:
    """Indices of the `count` best scores, and of any that tie with the last of those."""
    # The column maxima are distinct entries, so the count-th largest is a lower bound that few scores pass.
    columns = min(scores.size, max(CHUNK, 4 * count))
    maxima = scores[: scores.size // columns * columns].reshape(-1, columns).max(axis=0)
    floor = np.partition(maxima, -count)[-count]
    passed = np.flatnonzero(scores >= floor)
    best = scores.take(passed)
    return passed.compress(best >= np.partition(best, -count)[-count])


def _nucleus(weights: Logits, top_p: float) -> NDArray[np.intp]:
    """Top-p: the indices of the fewest weights that hold `top_p` of the total."""
    total = float(weights.sum())
    # Only weights above a floor are sorted. With a factor of 1, those below it hold less than 1 - top_p
    # together. A higher floor is usually enough, so it is tried first.
    for floor in (_FIRST_FLOOR_FACTOR, 1):
        heavy = np.flatnonzero(weights >= min(1.0, floor * (1 - top_p) * total / weights.size))
        heavy_weights = weights.take(heavy)
        if heavy_weights.sum() > top_p * total:
            break
    ranked = np.sort(heavy_weights)[::-1]
    count = min(int(ranked.astype(np.float64).cumsum().searchsorted(top_p * total)) + 1, ranked.size)
    kept = heavy_weights > ranked[count - 1]
    ties = np.flatnonzero(heavy_weights == ranked[count - 1])
    kept[ties[: count - np.count_nonzero(kept)]] = True
    return heavy.compress(kept)


def _locate(weights: Logits, fraction: float) -> int:
    """Inverse CDF sampling: the index at which the weights' running sum passes `fraction` of their total."""
    starts = np.arange(0, weights.size, CHUNK)
    bounds = np.add.reduceat(weights, starts).astype(np.float64).cumsum()
    chunk = int(bounds.searchsorted(fraction * bounds[-1], side="right"))
    before = bounds[chunk - 1] if chunk else 0.0
    fraction = min((fraction * bounds[-1] - before) / (bounds[chunk] - before), BELOW_ONE)
    bounds = weights[starts[chunk] :][:CHUNK].astype(np.float64).cumsum()
    return int(starts[chunk] + bounds.searchsorted(fraction * bounds[-1], side="right"))


def score_token(logits: Logits, token_id: int, top: int, vocabulary: Vocabulary) -> TokenLogprob:
    """The token's logprob under the raw logits, with the `top` likeliest real tokens."""
    check_finite(logits)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    best: tuple[TokenLogprob, ...] = ()
    if top:
        real = logprobs[: vocabulary.size]
        real[vocabulary.gaps] = -np.inf
        top = min(top, real.size - vocabulary.gaps.size)
        top_ids = _top(real, top)
        ranked = top_ids[np.argsort(-real[top_ids], kind="stable")[:top]].tolist()
        best = tuple(TokenLogprob(i, float(real[i]), vocabulary.bytes_of(i)) for i in ranked)
    return TokenLogprob(token_id, float(logprobs[token_id]), vocabulary.bytes_of(token_id), best)
