"""When each token of a call arrived, and the figures that follow from many such records."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self


@dataclass
class Timeline:
    """Times are from `time.perf_counter`. Tokens that came in one message share one."""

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
        """By nearest rank, so each is a value that was seen."""
        ranked = sorted(values)
        return cls(*(ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.99))) if ranked else None


@dataclass(frozen=True)
class Figures:
    """Rates and latencies count completed calls only."""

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
