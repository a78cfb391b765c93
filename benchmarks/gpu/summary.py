"""One load's figures, and the tables and ratios that end the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from benchmarks.gpu.options import (
    OURS_BFLOAT16,
    OURS_DRAFTING,
    OURS_FP8,
    OURS_NF4,
    PEER_BFLOAT16,
    PEER_FP8,
    PEER_NF4,
)
from benchmarks.harness.results import markdown
from benchmarks.harness.steady_load import SteadyFigures

GREEDY, COPY = "greedy", "copy"
_LEVEL = 0.97  # what "level with" means
# A server, the one that it is compared with, and the least ratio of their tokens a second, by callers.
_TARGETS: tuple[tuple[str, str, dict[int, float]], ...] = (
    (OURS_NF4, PEER_NF4, {8: 2, 64: 2}),
    (OURS_NF4, OURS_BFLOAT16, dict.fromkeys((1, 8, 64), 1)),
    (OURS_BFLOAT16, PEER_BFLOAT16, dict.fromkeys((1, 8, 64, 256), _LEVEL)),
    (OURS_NF4, PEER_BFLOAT16, {}),
    (OURS_FP8, PEER_FP8, dict.fromkeys((1, 8, 64, 256), _LEVEL)),
    (OURS_DRAFTING, OURS_BFLOAT16, dict.fromkeys((1, 8, 64), 0.98)),
)
_COPY_TARGETS: dict[int, float] = {1: 2, 8: 2}  # only the server that drafts is compared on that load


@dataclass(frozen=True)
class Figure:
    server: str
    version: str
    load: str
    callers: int
    tokens_per_second: float
    first_token_ms: float | None  # the median
    between_tokens_ms: float  # the mean
    between_tokens_p99_ms: float
    idle_share: float | None
    client_busy: float

    @classmethod
    def of(
        cls, server: str, version: str, load: str, callers: int, measured: SteadyFigures, idle: float | None
    ) -> Self:
        first = 1000 * measured.first_token.p50 if measured.first_token else None
        between = 1000 * measured.mean_between_tokens, 1000 * measured.between_tokens.p99
        rate = measured.tokens_per_second
        return cls(server, version, load, callers, rate, first, *between, idle, measured.client_busy)

    @property
    def name(self) -> str:
        return f"{self.server} {self.version}"

    def cells(self) -> dict[str, str]:
        return {
            "tokens/s": f"{self.tokens_per_second:.0f}",
            "ms to the first token": "-" if self.first_token_ms is None else f"{self.first_token_ms:.0f}",
            "ms between tokens": f"{self.between_tokens_ms:.1f}",
            "ms at p99": f"{self.between_tokens_p99_ms:.1f}",
            "device idle": "-" if self.idle_share is None else f"{self.idle_share:.0%}",
            "client busy": f"{self.client_busy:.0%}",
        }

    def __str__(self) -> str:
        cells = ", ".join(f"{value} {title}" for title, value in self.cells().items())
        return f"{self.name}, {self.load} at {self.callers}: {cells}"


def summary(figures: Sequence[Figure]) -> str:
    if not figures:
        return "Nothing was measured."
    loads = list(dict.fromkeys(figure.load for figure in figures))
    ordered = sorted(figures, key=lambda figure: (loads.index(figure.load), figure.callers))
    rows = [(f.load, str(f.callers), f.name, *f.cells().values()) for f in ordered]
    tables = [markdown([("load", "callers", "server", *figures[0].cells()), *rows])]
    if ratios := list(_ratios(ordered)):
        tables.append(markdown([("tokens/s of", "over", "load", "callers", "ratio", "target"), *ratios]))
    return "\n\n".join(["", *tables, ""])


def _ratios(figures: Sequence[Figure]) -> Iterator[tuple[str, ...]]:
    found = {(figure.server, figure.load, figure.callers): figure for figure in figures}
    for server, other, targets in _TARGETS:
        for ours in figures:
            if ours.server == server and (theirs := found.get((other, ours.load, ours.callers))):
                ratio, verdict = ours.tokens_per_second / theirs.tokens_per_second, ""
                if target := (_COPY_TARGETS if ours.load == COPY else targets).get(ours.callers):
                    verdict = f"{target}x: {'met' if ratio >= target else 'MISSED'}"
                yield server, theirs.name, ours.load, str(ours.callers), f"{ratio:.2f}x", verdict
