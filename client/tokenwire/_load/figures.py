"""Token arrival times, and the throughput and latency statistics computed from them."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self


@dataclass
class Timeline:
    """A call's send time and token arrival times, by `time.perf_counter`. A message's tokens share one."""

    sent: float = field(default_factory=time.perf_counter)
    tokens: list[float] = field(default_factory=list)
    error: str | None = None  # the name of the status that the call failed with

    def note(self, token_count: int) -> None:
        self.tokens += [time.perf_counter()] * token_count

    @property
    def first_token_seconds(self) -> float:
        return self.tokens[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens)]


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        """The nearest-rank percentiles, so each is an observed value. None if there are no values."""
        ranked = sorted(values)
        return cls(*(ranked[math.ceil(q * len(ranked)) - 1] for q in (0.5, 0.99))) if ranked else None


@dataclass(frozen=True)
class Figures:
    """The statistics of one load. Rates and latencies count completed calls only."""

    completed: int
    failed: dict[str, int]
    seconds: float
    tokens_per_second: float
    requests_per_second: float
    first_token_seconds: Percentiles | None
    between_tokens_seconds: Percentiles | None

    @classmethod
    def of(cls, timelines: Sequence[Timeline], seconds: float) -> Self:
        completed = [timeline for timeline in timelines if timeline.error is None]
        return cls(
            completed=len(completed),
            failed=dict(Counter(timeline.error for timeline in timelines if timeline.error)),
            seconds=seconds,
            tokens_per_second=sum(len(timeline.tokens) for timeline in completed) / seconds,
            requests_per_second=len(completed) / seconds,
            first_token_seconds=Percentiles.of([timeline.first_token_seconds for timeline in completed]),
            between_tokens_seconds=Percentiles.of([gap for timeline in completed for gap in timeline.gaps]),
        )
