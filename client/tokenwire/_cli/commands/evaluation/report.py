"""The result of `tokenwire eval`: each model's figures, and the best against the next."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tokenwire._cli.commands.evaluation import intervals
from tokenwire._cli.commands.evaluation.held_out import Example
from tokenwire._cli.commands.evaluation.intervals import Estimate
from tokenwire._cli.commands.evaluation.measure import EXACT_MATCH, FIGURES, LOSS, Measure


@dataclass(frozen=True)
class Measured:
    """A model, with a measure for each example."""

    name: str
    fingerprint: str
    measures: Sequence[Measure]

    def values(self, figure: str) -> list[float]:
        """Empty if the model lacks that figure, as the base does the reward accuracy."""
        return [measure.figures[figure] for measure in self.measures if figure in measure.figures]


@dataclass(frozen=True)
class ModelResult:
    name: str
    fingerprint: str
    tokens: int
    figures: Mapping[str, Estimate]


@dataclass(frozen=True)
class Answer:
    """What one model made of one example."""

    model: str
    loss: float
    reply: Any
    matches: bool | None
    figures: Mapping[str, float]


@dataclass(frozen=True)
class Difference:
    line: int
    prompt: str  # of a chat, its last message
    gold: Any
    answers: tuple[Answer, Answer]


@dataclass(frozen=True)
class Comparison:
    """The best model minus the next."""

    next: str
    figures: Mapping[str, Estimate]
    beyond_noise: bool  # whether the figure that ranks them differs significantly
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class Report:
    examples: int
    left_out: tuple[dict[str, int | str], ...]
    failed: tuple[dict[str, str], ...]
    unit: str  # what a `line` counts
    rank_by: str
    is_rate: Mapping[str, bool]  # for each figure, whether every example gave 0 or 1
    models: tuple[ModelResult, ...]
    best: str
    comparison: Comparison | None

    def as_json(self) -> dict[str, Any]:
        """Each figure is a key of its model and of the comparison."""
        plain = asdict(self)
        for entry in filter(None, [*plain["models"], plain["comparison"]]):
            entry |= dict.fromkeys([LOSS, EXACT_MATCH, *self.is_rate]) | entry.pop("figures")
        del plain["is_rate"], plain["unit"]
        return plain | {"rank_by": spelled(self.rank_by, "-")}


def spelled(figure: str, space: str = " ") -> str:
    """A figure's name in text or in a flag. A user's metric keeps its function's name."""
    return figure.replace("_", space) if figure in FIGURES else figure


def build_report(
    examples: Sequence[Example],
    models: Sequence[Measured],
    refused: Mapping[int, str],
    failed: Mapping[str, str],
    rank_by: str,
    shown: int,
) -> Report:
    names = dict.fromkeys(name for model in reversed(models) for name in model.measures[0].figures)
    is_rate = {name: all({0, 1}.issuperset(model.values(name)) for model in models) for name in names}
    results = {model.name: _result(model, is_rate) for model in models}

    def rank(model: Measured) -> tuple[float, float]:
        figures = results[model.name].figures
        return -figures[rank_by].value if rank_by != LOSS else 0, figures[LOSS].value

    best, *others = sorted((model for model in models if rank_by in results[model.name].figures), key=rank)
    # A run's last checkpoint is also saved as its final model, and is no rival to itself.
    second = next((m for m in others if m.fingerprint != best.fingerprint or not m.fingerprint), None)
    return Report(
        examples=len(examples),
        left_out=tuple({"line": line, "cause": cause} for line, cause in sorted(refused.items())),
        failed=tuple({"model": name, "cause": cause} for name, cause in failed.items()),
        unit=examples[0].unit,
        rank_by=rank_by,
        is_rate={LOSS: False, **is_rate},
        models=tuple(results.values()),
        best=best.name,
        comparison=_compare(examples, best, second, is_rate, rank_by, shown) if second else None,
    )


def _result(model: Measured, is_rate: Mapping[str, bool]) -> ModelResult:
    figures = {LOSS: intervals.loss(model.measures)}
    for name in is_rate:
        if values := model.values(name):
            figures[name] = intervals.rate(values) if is_rate[name] else intervals.mean(values)
    return ModelResult(model.name, model.fingerprint, sum(each.tokens for each in model.measures), figures)


def _compare(
    examples: Sequence[Example],
    best: Measured,
    second: Measured,
    is_rate: Mapping[str, bool],
    rank_by: str,
    shown: int,
) -> Comparison:
    figures = {LOSS: intervals.loss_difference(best.measures, second.measures)}
    for name in is_rate:
        if (ours := best.values(name)) and (theirs := second.values(name)):
            difference = intervals.rate_difference if is_rate[name] else intervals.mean_difference
            figures[name] = difference(ours, theirs)

    def gap(index: int) -> tuple[float, float]:
        ours, theirs = best.measures[index], second.measures[index]
        ranked = ours.figures.get(rank_by, 0) - theirs.figures.get(rank_by, 0)
        return abs(ranked), abs(ours.loss_sum - theirs.loss_sum)

    differences = (
        Difference(
            examples[index].line,
            examples[index].question,
            best.measures[index].gold,
            (_answer(best, index), _answer(second, index)),
        )
        for index in sorted(range(len(examples)), key=gap, reverse=True)[:shown]
    )
    return Comparison(second.name, figures, figures[rank_by].excludes_zero, tuple(differences))


def _answer(model: Measured, index: int) -> Answer:
    measure = model.measures[index]
    matches = None if (match := measure.figures.get(EXACT_MATCH)) is None else bool(match)
    return Answer(model.name, measure.loss_sum / measure.tokens, measure.reply, matches, measure.figures)
