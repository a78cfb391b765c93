"""Repeated measurements, as a table."""

import statistics
import sys
from collections.abc import Iterable, Sequence


def markdown_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown(rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(map(markdown_line, (header, ["---"] * len(header), *body)))


def streams_column(streams: int) -> str:
    return "1 stream" if streams == 1 else f"{streams} streams"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


class Results:
    def __init__(self, title: str) -> None:
        self.title = title
        self.rounds: dict[str, dict[str, list[float]]] = {}  # row, then column

    def add(self, row: str, column: str, value: float) -> None:
        self.rounds.setdefault(row, {}).setdefault(column, []).append(value)
        print(f"{self.title}: {row}, {column}: {figure(value)}", file=sys.stderr)

    def median(self, row: str, column: str) -> float:
        return statistics.median(self.rounds[row][column])

    def paired_ratio(self, cell: tuple[str, str], baseline: tuple[str, str]) -> float:
        """The median over the rounds. The two halves of a round share most of the machine's drift."""
        ours, theirs = (self.rounds[row][column] for row, column in (cell, baseline))
        return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for cells in self.rounds.values() for column in cells))

    def table(self) -> str:
        """Each cell is a median with its range."""

        def cell(values: Sequence[float]) -> str:
            spread = f" ({figure(min(values))}-{figure(max(values))})" if values[1:] else ""
            return figure(statistics.median(values)) + spread if values else ""

        body = [[row, *(cell(cells.get(c, ())) for c in self.columns)] for row, cells in self.rounds.items()]
        return markdown([[self.title, *self.columns], *body])
