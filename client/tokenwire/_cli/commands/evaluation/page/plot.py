"""Plots one figure by checkpoint, with its intervals.

Positions are percentages, so the plot stretches to any width while its text keeps its size.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from xml.etree.ElementTree import Element

from tokenwire._cli.commands.evaluation.intervals import Estimate
from tokenwire._cli.commands.evaluation.measure import LOSS
from tokenwire._cli.commands.evaluation.models import step_of
from tokenwire._cli.commands.evaluation.page.elements import element
from tokenwire._cli.commands.evaluation.report import Report, spelled
from tokenwire._cli.commands.evaluation.view import written
from tokenwire._options import BASE

_MOST_LABELS = 10
_LABEL_CHARACTERS = 12
_GRID_STEPS = 5
_MOST_STRETCH = 4  # by how much the base may stretch the axis, and so flatten the checkpoints


def plot(report: Report, figure: str) -> Element:
    is_rate, names = report.is_rate[figure], [model.name for model in report.models]
    points = {model.name: model.figures[figure] for model in report.models if figure in model.figures}
    caption = "lower is better" if figure == LOSS else "higher is better"
    if figure == LOSS and _base_is_far(points):
        caption += f"; {BASE}, at {written(points.pop(BASE), is_rate)[0]}, is off the scale"
    ticks = _ticks(*_extent(points.values()))
    x = {name: f"{(index + 0.5) / len(names):.2%}" for index, name in enumerate(names)}

    def y(value: float) -> str:
        return f"{(ticks[-1] - value) / (ticks[-1] - ticks[0]):.2%}"

    marks = []
    for tick in ticks:
        marks.append(element("line.grid", x1="0", x2="100%", y1=y(tick), y2=y(tick)))
        label = f"{100 * tick:.6g}%" if is_rate else f"{tick:.6g}"
        marks.append(element("text.tick", label, x="-6", y=y(tick)))
    for left, right in pairwise(points):
        if step_of(left) is not None and step_of(right) is not None and _run(left) == _run(right):
            ends = {"y1": y(points[left].value), "y2": y(points[right].value)}
            marks.append(element("line.curve", x1=x[left], x2=x[right], **ends))
    for name, point in points.items():
        parts = [element("title", "{}: {} ({})".format(name, *written(point, is_rate)))]
        if math.isfinite(point.high):
            parts.append(element("line", x1=x[name], x2=x[name], y1=y(point.low), y2=y(point.high)))
        parts.append(element("circle", cx=x[name], cy=y(point.value), r="4"))
        marks.append(element("g.point best" if name == report.best else "g.point", *parts))
    labels = dict(_labels(report))
    marks += (element("svg", element("text.name", labels[name]), x=x[name], y="100%") for name in labels)
    about = {"role": "img", "aria-label": f"{spelled(figure)} by checkpoint, as in the table"}
    heading = element("figcaption", element("h3", spelled(figure)), element("p.faint", caption))
    longest = f"--longest-label: {max(map(len, labels.values()))}"
    return element("figure", heading, element("div.axes", element("svg", *marks, **about), style=longest))


def _run(name: str) -> str:
    return name.rpartition("/")[0]


def _base_is_far(points: Mapping[str, Estimate]) -> bool:
    others = [point for name, point in points.items() if name != BASE]
    if len(others) < 2:
        return False
    (low, high), (least, most) = _extent(points.values()), _extent(others)
    return high - low > _MOST_STRETCH * (most - least)


def _extent(points: Iterable[Estimate]) -> tuple[float, float]:
    values = [
        each for point in points for each in (point.low, point.value, point.high) if math.isfinite(each)
    ]
    return min(values), max(values)


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    if high - low < 1e-4 * max(1, abs(high)):
        low, high = low - 0.01 * max(1, abs(low)), high + 0.01 * max(1, abs(high))
    least = (high - low) / _GRID_STEPS
    power = 10 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _labels(report: Report) -> Iterator[tuple[str, str]]:
    """The models to name on the axis, evenly spaced and with the best among them. One run's go by step."""
    names = [model.name for model in report.models]
    runs = {_run(name) for name in names if step_of(name) is not None}
    every = math.ceil(len(names) / _MOST_LABELS)
    for name in names[names.index(report.best) % every :: every]:
        if (step := step_of(name)) is not None:
            label = str(step) if len(runs) == 1 else f"{_run(name).rpartition('/')[2]} {step}"
        else:
            label = "final" if len(runs) == 1 and name in runs else name
        yield name, label if len(label) <= _LABEL_CHARACTERS else f"…{label[1 - _LABEL_CHARACTERS :]}"
