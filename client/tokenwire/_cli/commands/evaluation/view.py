"""Writes the report of `tokenwire eval` for people: a table, a verdict and some examples."""

import json
import math
from collections.abc import Iterator, Sequence

from tokenwire._cli.commands.evaluation.intervals import Estimate
from tokenwire._cli.commands.evaluation.report import Comparison, Difference, Report

_SHOWN_CHARACTERS = 200


def report_lines(report: Report) -> Iterator[str]:
    rows = [
        [
            "model",
            "loss",
            "95% interval",
            *(["exact match", "95% interval"] if report.models[0].exact_match else []),
        ]
    ]
    for model in report.models:
        rows.append([model.name, f"{model.loss.value:.4f}", _range(model.loss, ".4f")])
        if rate := model.exact_match:
            rows[-1] += [f"{rate.value:.1%}", _range(rate, ".1%")]
    yield from _table(rows)
    yield ""
    measure = "lowest loss" if report.rank_by == "loss" else "most exact matches"
    examples = "1 example" if report.examples == 1 else f"{report.examples} examples"
    yield f"{report.best} has the {measure} on {examples}."
    [best] = (model for model in report.models if model.name == report.best)
    if twins := [m.name for m in report.models if m is not best and m.fingerprint == best.fingerprint != ""]:
        yield f"It has the same weights as {', '.join(twins)}."
    if report.comparison:
        yield from _verdict(report.comparison)


def _verdict(comparison: Comparison) -> Iterator[str]:
    verdict = "is more than noise" if comparison.beyond_noise else "could be noise"
    yield f"Its lead over {comparison.next} {verdict}:"
    yield f"  loss {comparison.loss.value:+.4f} ({_range(comparison.loss, '+.4f')})"
    if rate := comparison.exact_match:
        yield f"  exact match {rate.value:+.1%} ({_range(rate, '+.1%')})"
    yield ""
    yield "The two differ most on:"
    for difference in comparison.differences:
        yield ""
        yield from _example(difference)


def _example(difference: Difference) -> Iterator[str]:
    rows = [
        [f"line {difference.line}", "", _quoted(difference.prompt)],
        ["gold", "", _quoted(difference.gold)],
    ]
    for answer in difference.answers:
        reply = "" if answer.reply is None else _quoted(answer.reply)
        rows.append([answer.model, f"loss {answer.loss:.4f}", reply])
    return (f"  {line}" for line in _table(rows))


def _range(estimate: Estimate, form: str) -> str:
    return f"{estimate.low:{form}} to {estimate.high:{form}}" if math.isfinite(estimate.high) else "unknown"


def _quoted(text: str) -> str:
    """The text on one line, with its middle left out if it is long."""
    half = _SHOWN_CHARACTERS // 2
    return json.dumps(
        text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}", ensure_ascii=False
    )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
