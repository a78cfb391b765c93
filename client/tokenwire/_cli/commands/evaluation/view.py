"""Puts the report of `tokenwire eval` in words, and writes it for a terminal."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tokenwire._cli.commands.evaluation.intervals import Estimate
from tokenwire._cli.commands.evaluation.measure import EXACT_MATCH, LOSS
from tokenwire._cli.commands.evaluation.report import Comparison, Difference, Report, spelled

_SHOWN_CHARACTERS = 200
_BEST = {LOSS: "lowest loss", EXACT_MATCH: "most exact matches"}


def report_lines(report: Report) -> Iterator[str]:
    rows = [["model", *(title for name in report.is_rate for title in (spelled(name), "95% interval"))]]
    for model in report.models:
        cells = (written(model.figures.get(name), is_rate) for name, is_rate in report.is_rate.items())
        rows.append([model.name, *(text for cell in cells for text in cell)])
    yield from _table(rows)
    yield ""
    yield from winner_lines(report)
    if comparison := report.comparison:
        yield verdict(comparison)
        yield from (f"  {line}" for line in lead_lines(report, comparison))
        yield ""
        yield "The two differ most on:"
        for difference in comparison.differences:
            yield ""
            yield from (f"  {line}" for line in _table(example_rows(report, difference)))


def written(estimate: Estimate | None, is_rate: bool, sign: str = "") -> tuple[str, str]:
    """The value and its interval."""
    if estimate is None:
        return "", ""
    form = sign + (".1%" if is_rate else ".4f")
    bounds = f"{estimate.low:{form}} to {estimate.high:{form}}" if math.isfinite(estimate.high) else "unknown"
    return f"{estimate.value:{form}}", bounds


def winner_lines(report: Report) -> Iterator[str]:
    quality = _BEST.get(report.rank_by) or f"highest {spelled(report.rank_by)}"
    examples = "1 example" if report.examples == 1 else f"{report.examples} examples"
    yield f"{report.best} has the {quality} on {examples}."
    [best] = (model for model in report.models if model.name == report.best)
    if twins := [m.name for m in report.models if m is not best and m.fingerprint == best.fingerprint != ""]:
        yield f"It has the same weights as {', '.join(twins)}."


def verdict(comparison: Comparison) -> str:
    size = "is more than noise" if comparison.beyond_noise else "could be noise"
    return f"Its lead over {comparison.next} {size}:"


def lead_lines(report: Report, comparison: Comparison) -> Iterator[str]:
    for name, estimate in comparison.figures.items():
        value, bounds = written(estimate, report.is_rate[name], "+")
        yield f"{spelled(name)} {value} ({bounds})"


def example_rows(report: Report, difference: Difference) -> list[list[str]]:
    """Each row has whose text it is, its figures, and the text."""
    rows = [
        [f"{report.unit} {difference.line}", "", _quoted(difference.prompt)],
        ["gold", "", _quoted(difference.gold)],
    ]
    for answer in difference.answers:
        figures = f"loss {answer.loss:.4f}"
        if report.rank_by not in _BEST:
            figures += f", {spelled(report.rank_by)} {answer.figures[report.rank_by]:.4g}"
        rows.append([answer.model, figures, "" if answer.reply is None else _quoted(answer.reply)])
    return rows


def _quoted(value: Any) -> str:
    """A text or a label on one line, with the middle of a long text left out."""
    half = _SHOWN_CHARACTERS // 2
    if isinstance(value, str) and len(value) > 2 * half:
        value = f"{value[:half]} ... {value[-half:]}"
    return json.dumps(value, ensure_ascii=False)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
