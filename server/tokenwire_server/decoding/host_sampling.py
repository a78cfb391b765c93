"""Sampling in numpy, with transformers' logits processors in their order. The GPU sampler's reference."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding.sampler_io import (
    BELOW_ONE,
    CHUNK,
    GREEDY_BELOW,
    Draws,
    Ids,
    Logits,
    SamplerInput,
    SamplerOutput,
    TopLogprobs,
)

_FIRST_FLOOR_FACTOR = 4
_TYPICAL_REACHES = (1, 2, 4, 8, np.inf)  # in nats
_CACHED_LOGITS = 2**16  # rows are processed in groups of about this many logits, to stay in cache


def sample_rows(
    logits: Logits, rows: Sequence[int], edits: Mapping[int, SamplerInput], draws: Draws | None
) -> list[SamplerOutput]:
    """`sample` for several rows. Those without edits are checked, and if greedy also sampled, together."""
    if not draws:
        return [sample(logits[row], edits[row]) for row in rows]
    plain, found = [row for row in rows if row not in edits], dict[int, SamplerOutput]()
    is_greedy = (draws.settings[:, 0] < GREEDY_BELOW).tolist()
    for start in range(0, len(plain), count := max(1, _CACHED_LOGITS // logits.shape[1])):
        first, *_ = some = plain[start : start + count]
        values = logits[first : first + len(some)] if some[-1] - first < len(some) else logits[some]
        if is_finite(values):
            scores = values[:, : draws.size]
            best = scores.argmax(1).tolist() if any(is_greedy[row] for row in some) else []
            for index, row in enumerate(some):
                token_id = best[index] if is_greedy[row] else _draw(scores[index], *draws.of_row(row))
                found[row] = SamplerOutput(token_id)
    return [found.get(row) or sample(logits[row], edits.get(row) or draws.input_of(row)) for row in rows]


def sample(logits: Logits, inputs: SamplerInput) -> SamplerOutput:
    """Sample one token from a row of logits."""
    if not is_finite(logits):
        return SamplerOutput(0, finite=False)
    if (token_id := inputs.forced) is None:
        scores, token_ids = _allowed_scores(logits, inputs)
        if inputs.allowed is not None and scores.max(initial=-np.inf) == -np.inf:
            return SamplerOutput(0, possible=False)
        if inputs.processed_logprobs:
            return _sample_with_processed_logprobs(scores, token_ids, inputs)
        index = scores.argmax() if inputs.greedy else _draw(scores, inputs.sampling, inputs.uniform)
        token_id = int(index if token_ids is None else token_ids[index])
    elif inputs.processed_logprobs:  # a forced token is certain
        return SamplerOutput(token_id, top=((token_id, 0.0),) if inputs.top_logprobs else ())
    if inputs.top_logprobs is None:
        return SamplerOutput(token_id)
    logprob, top = logprobs_of(logits, token_id, inputs.top_logprobs, inputs.size, inputs.gaps)
    return SamplerOutput(token_id, logprob=logprob, top=top)


def _allowed_scores(logits: Logits, inputs: SamplerInput) -> tuple[Logits, Ids | None]:
    """The edited scores under the grammar's mask, and their token ids if they are not the vocabulary's."""
    scores, token_ids = edited(logits, inputs), None
    if (allowed := inputs.allowed) is not None:
        # Most masks allow nearly all tokens or nearly none. Top-k is slow over thousands of ties at -inf.
        if 2 * np.count_nonzero(allowed) < allowed.size:
            token_ids = np.flatnonzero(allowed)
            scores = scores.take(token_ids)
        else:
            scores[np.flatnonzero(~allowed)] = -np.inf
    return scores, token_ids


def _sample_with_processed_logprobs(
    scores: Logits, token_ids: Ids | None, inputs: SamplerInput
) -> SamplerOutput:
    indices, weights = candidates(scores, inputs.warpers)
    drawn = int(scores.argmax()) if inputs.greedy else _locate(weights, inputs.uniform)
    listed = [drawn]
    if inputs.top_logprobs:
        best = top_indices(weights, min(inputs.top_logprobs, int(np.count_nonzero(weights))))
        listed += best[np.argsort(-weights[best], kind="stable")[: inputs.top_logprobs]].tolist()
    ids = indices[listed] if token_ids is None else token_ids[indices[listed]]
    logprobs = np.log(weights[listed]) - np.log(weights.sum())
    (token_id, logprob), *top = zip(ids.tolist(), logprobs.tolist(), strict=True)
    return SamplerOutput(token_id, logprob=logprob, top=tuple(top))


def edited(logits: Logits, inputs: SamplerInput) -> Logits:
    """The scores of the vocabulary's tokens after the biases, the penalties and the bans."""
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


def _draw(scores: Logits, sampling: Sampling, uniform: float) -> int:
    indices, weights = candidates(scores, sampling)
    return int(indices[_locate(weights, uniform)])


def is_finite(logits: Logits) -> bool:
    # max and min both propagate NaN, and unlike np.isfinite they need no temporary array.
    return math.isfinite(logits.max()) and math.isfinite(logits.min())


def candidates(scores: Logits, sampling: Sampling) -> tuple[NDArray[np.intp], Logits]:
    """The ids that survive top-k, top-p, min-p and typical-p, ascending, and their weights, up to 1."""
    token_ids = None  # all of them
    if 0 < sampling.top_k < scores.size:
        token_ids = top_indices(scores, sampling.top_k)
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
    if sampling.typical_p < 1:
        typical = _typical(weights, sampling.typical_p)
        kept, weights = kept.take(typical), weights.take(typical)
    return kept if token_ids is None else token_ids[kept], weights


def top_indices(scores: Logits, count: int) -> NDArray[np.intp]:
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


def _typical(weights: Logits, typical_p: float) -> NDArray[np.intp]:
    """Typical-p: the indices whose surprisal is nearest the entropy, until they hold that much of the total.

    As in transformers, a tie with the last one stays, and the likeliest token may go.
    """
    possible = np.flatnonzero(weights > 0)
    weights = weights.take(possible)
    total = float(weights.sum())
    # The weights need no normalizing, which would shift the surprisals and the entropy alike.
    logs = np.log(weights)
    distances = np.abs(logs - (weights * logs).sum() / total)
    # Sort only the tokens near the entropy, since the long tail is far from it.
    for reach in _TYPICAL_REACHES:
        near = np.flatnonzero(distances <= reach)
        if weights.take(near).sum() > typical_p * total:
            break
    ranked = near.take(distances.take(near).argsort())
    last = int(weights.take(ranked).astype(np.float64).cumsum().searchsorted(typical_p * total))
    return possible.compress(distances <= distances[ranked[min(last, ranked.size - 1)]])


def _locate(weights: Logits, fraction: float) -> int:
    """Inverse CDF sampling: the index at which the weights' running sum passes `fraction` of their total."""
    start = 0
    if weights.size > CHUNK:
        bounds = np.add.reduceat(weights, np.arange(0, weights.size, CHUNK)).astype(np.float64).cumsum()
        chunk = int(bounds.searchsorted(fraction * bounds[-1], side="right"))
        start, before = chunk * CHUNK, bounds[chunk - 1] if chunk else 0.0
        fraction = min((fraction * bounds[-1] - before) / (bounds[chunk] - before), BELOW_ONE)
    bounds = weights[start : start + CHUNK].astype(np.float64).cumsum()
    return start + int(bounds.searchsorted(fraction * bounds[-1], side="right"))


def log_softmax(logits: Logits) -> Logits:
    logprobs: Logits = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def logprobs_of(logits: Logits, token_id: int, top: int, size: int, gaps: Ids) -> tuple[float, TopLogprobs]:
    """The token's logprob under the raw logits, and those of the `top` likeliest real tokens."""
    logprobs = log_softmax(logits)
    if not top:
        return float(logprobs[token_id]), ()
    real = logprobs[:size]
    real[gaps] = -np.inf
    top = min(top, real.size - gaps.size)
    top_ids = top_indices(real, top)
    ranked = top_ids[np.argsort(-real[top_ids], kind="stable")[:top]].tolist()
    return float(logprobs[token_id]), tuple((other, float(real[other])) for other in ranked)
