"""Estimates with 95% confidence intervals. Examples count as independent, and their tokens do not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from tokenwire._cli.commands.evaluation.measure import Measure

_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
_FEW_DEGREES = {1: 12.706, 2: 4.303, 3: 3.182}  # Student's t, where its series is poor


@dataclass(frozen=True)
class Estimate:
    """A bound is infinite if there are too few examples for one."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def loss(measures: Sequence[Measure]) -> Estimate:
    """The mean over all gold tokens, as a trainer reports it."""
    value, deviations = _loss_terms(measures)
    found = _around(value, deviations)
    return Estimate(value, max(0, found.low), found.high)


def loss_difference(first: Sequence[Measure], second: Sequence[Measure]) -> Estimate:
    """The difference in loss, paired by example so that one that is hard for both models adds no noise."""
    (ours, own), (theirs, other) = _loss_terms(first), _loss_terms(second)
    return _around(ours - theirs, [left - right for left, right in zip(own, other, strict=True)])


def mean(values: Sequence[float]) -> Estimate:
    return _around(fmean(values), values)


def mean_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    return mean([ours - theirs for ours, theirs in zip(first, second, strict=True)])


def rate(hits: Sequence[float]) -> Estimate:
    """The mean of ones and zeros with Wilson's interval, which stays useful at 0% and 100%."""
    share, weight = fmean(hits), _Z**2 / len(hits)
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(0, min(share, centre - reach)), min(1, max(share, centre + reach)))


def rate_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The paired difference of two rates, with Bonett and Price's interval: one more win for each side."""
    pairs = list(zip(first, second, strict=True))
    wins = sum(ours > theirs for ours, theirs in pairs)
    losses = sum(ours < theirs for ours, theirs in pairs)
    count = len(pairs) + 2
    won, lost = (wins + 1) / count, (losses + 1) / count
    reach = _Z * math.sqrt((won + lost - (won - lost) ** 2) / count)
    return Estimate((wins - losses) / len(pairs), max(-1, won - lost - reach), min(1, won - lost + reach))


def _loss_terms(measures: Sequence[Measure]) -> tuple[float, list[float]]:
    """The ratio of two sums, and each example's pull on it, by the delta method."""
    tokens = fmean(measure.tokens for measure in measures)
    value = fmean(measure.loss_sum for measure in measures) / tokens
    return value, [(measure.loss_sum - value * measure.tokens) / tokens for measure in measures]


def _around(value: float, deviations: Sequence[float]) -> Estimate:
    count = len(deviations)
    reach = _student(count - 1) * stdev(deviations) / math.sqrt(count) if count > 1 else math.inf
    return Estimate(value, value - reach, value + reach)


def _student(degrees: int) -> float:
    """Student's t at this level, from its series around the normal quantile."""
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return _FEW_DEGREES.get(degrees) or z + math.fsum(term / degrees**n for n, term in enumerate(terms, 1))
