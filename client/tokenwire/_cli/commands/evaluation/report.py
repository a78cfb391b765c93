"""The result of `tokenwire eval`: each model's figures, and the best against the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenwire._cli.commands.evaluation import intervals
from tokenwire._cli.commands.evaluation.examples import Example
from tokenwire._cli.commands.evaluation.intervals import Estimate
from tokenwire._cli.commands.evaluation.measuring import Measure, Model, as_text


@dataclass(frozen=True)
class ModelResult:
    name: str
    fingerprint: str
    tokens: int
    loss: Estimate
    exact_match: Estimate | None


@dataclass(frozen=True)
class Answer:
    """What one model made of one example."""

    model: str
    loss: float
    reply: str | None
    matches: bool | None


@dataclass(frozen=True)
class Difference:
    line: int
    prompt: str  # of a chat, its last message
    gold: str
    answers: tuple[Answer, Answer]


@dataclass(frozen=True)
class Comparison:
    """The best model minus the next."""

    next: str
    loss: Estimate
    exact_match: Estimate | None
    beyond_noise: bool  # whether the measure that ranks them differs significantly
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class Report:
    examples: int
    left_out: tuple[dict[str, int | str], ...]
    rank_by: str
    models: tuple[ModelResult, ...]
    best: str
    comparison: Comparison | None


def build_report(
    examples: Sequence[Example],
    measures: Mapping[Model, Sequence[Measure]],
    refused: Mapping[int, str],
    rank_by: str,
    shown: int,
) -> Report:
    """`measures` has one for each of `examples`, in their order."""
    results = {model: _result(model, own) for model, own in measures.items()}

    def rank(model: Model) -> tuple[float, float]:
        rate = results[model].exact_match
        return -rate.value if rate and rank_by != "loss" else 0, results[model].loss.value

    best, *others = sorted(results, key=rank)
    # A run's last checkpoint is also saved as its final adapter, and is no rival to itself.
    second = next((m for m in others if m.fingerprint != best.fingerprint or not m.fingerprint), None)
    pair = second and {model.name: measures[model] for model in (best, second)}
    return Report(
        examples=len(examples),
        left_out=tuple({"line": line, "cause": cause} for line, cause in sorted(refused.items())),
        rank_by=rank_by,
        models=tuple(results.values()),
        best=best.name,
        comparison=_compare(examples, pair, rank_by, shown) if pair else None,
    )


def _result(model: Model, measures: Sequence[Measure]) -> ModelResult:
    rate = None if measures[0].reply is None else intervals.match_rate(measures)
    tokens = sum(measure.tokens for measure in measures)
    return ModelResult(model.name, model.fingerprint, tokens, intervals.loss(measures), rate)


def _compare(
    examples: Sequence[Example], pair: Mapping[str, Sequence[Measure]], rank_by: str, shown: int
) -> Comparison:
    (best, first), (other, second) = pair.items()
    loss = intervals.loss_difference(first, second)
    rate = None if first[0].reply is None else intervals.match_difference(first, second)
    by_matches = rate is not None and rank_by != "loss"

    def gap(index: int) -> tuple[bool, float]:
        ours, theirs = first[index], second[index]
        return by_matches and ours.matches != theirs.matches, abs(ours.loss_sum - theirs.loss_sum)

    differences = [
        _difference(examples[index], (_answer(best, first[index]), _answer(other, second[index])))
        for index in sorted(range(len(examples)), key=gap, reverse=True)[:shown]
    ]
    decisive = rate if rate and by_matches else loss
    return Comparison(other, loss, rate, decisive.excludes_zero, tuple(differences))


def _answer(name: str, measure: Measure) -> Answer:
    matches = None if measure.reply is None else measure.matches
    return Answer(name, measure.loss_sum / measure.tokens, measure.reply, matches)


def _difference(example: Example, answers: tuple[Answer, Answer]) -> Difference:
    prompt = example.keywords.get("prompt") or as_text(example.keywords["messages"][-1])
    return Difference(example.line, prompt, as_text(example.gold), answers)
