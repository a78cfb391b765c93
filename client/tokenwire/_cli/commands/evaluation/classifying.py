"""Measures a classifier on a label, and a reward model on a pair, with the losses that they train on."""

import math
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from tokenwire._cli.commands.evaluation.calls import Calls
from tokenwire._cli.commands.evaluation.held_out import Answered, Labelled
from tokenwire._cli.commands.evaluation.measure import ACCURACY, PREFERENCE_ACCURACY, Measure

_INDEX = re.compile(r"([0-9]{1,9})(\.0*)?")
_TOLERANCE = 1e-4  # of probabilities in float32


async def measure_rewards(calls: Calls, example: Answered) -> Measure:
    keywords = example.keywords
    if "messages" in keywords:
        inputs = [{**keywords, "messages": [*keywords["messages"], reply]} for reply in example.replies]
    else:
        inputs = [keywords["prompt"] + reply for reply in example.replies]
        calls.note("raw texts are scored as written; TRL's RewardTrainer ends each with the EOS token")
    result = await calls.classify(*inputs)
    if len(result.labels) != 1:
        raise ValueError(f"pairs need a reward model, and this classifier has {len(result.labels)} outputs")
    chosen, rejected = (each.scores[0] for each in result.classifications)
    margin = chosen - rejected
    return Measure(_softplus(-margin), 1, {PREFERENCE_ACCURACY: margin > 0}, example.gold, margin=margin)


class LabelMeasurer:
    def __init__(self, calls: Calls, gold_labels: Sequence[Any]) -> None:
        self._calls = calls
        lists = (label if isinstance(label, list) else [label] for label in gold_labels)
        self._spellings = {str(label) for labels in lists for label in labels}

    async def measure(self, example: Labelled) -> Measure:
        result = await self._calls.classify(example.input)
        [found], names = result.classifications, result.labels
        try:
            if not found.probabilities:
                return _regression(found.scores, example.label)
            if len(names) == 1:
                return _binary(found.scores[0], example.label)
            if isinstance(example.label, list):
                if abs(math.exp(-_softplus(-found.scores[0])) - found.probabilities[0]) > _TOLERANCE:
                    raise ValueError("its label is a list, and the model chooses one label")
                return self._several_labels(found.scores, names, example.label)
            if abs(math.fsum(found.probabilities) - 1) > _TOLERANCE:
                raise ValueError("the model is multi-label, so a row needs a list of labels")
            return self._one_label(found.scores, names, example.label)
        except ValueError as error:
            raise ValueError(f"{example.place}: {error}") from None

    def _one_label(self, scores: Sequence[float], names: Sequence[str], label: Any) -> Measure:
        gold, top = self._index(names, label), max(scores)
        loss = top - scores[gold] + math.log(math.fsum(math.exp(score - top) for score in scores))
        chosen = scores.index(top)
        return Measure(loss, 1, {ACCURACY: chosen == gold}, names[gold], names[chosen])

    def _several_labels(self, scores: Sequence[float], names: Sequence[str], labels: list[Any]) -> Measure:
        if len(labels) == len(names) and all(label in (0, 1) for label in labels):
            gold = {index for index, label in enumerate(labels) if label}
        else:
            gold = {self._index(names, label) for label in labels}
        chosen = {index for index, score in enumerate(scores) if score > 0}
        loss = fmean(_softplus(-score if index in gold else score) for index, score in enumerate(scores))
        gold_names, chosen_names = ([names[index] for index in sorted(each)] for each in (gold, chosen))
        return Measure(loss, 1, {ACCURACY: chosen == gold}, gold_names, chosen_names)

    def _index(self, names: Sequence[str], label: Any) -> int:
        """A number is an index, unless every label in the file is a name, as with ratings named 1 to 5."""
        number = _INDEX.fullmatch(str(int(label) if isinstance(label, bool) else label))
        if str(label) in names and not (number and self._spellings.difference(names)):
            return names.index(str(label))
        if number and int(number[1]) < len(names):
            return int(number[1])
        raise ValueError(
            f"the label {reprlib.repr(label)} is neither one of the model's, {reprlib.repr(names)}, "
            f"nor an index from 0 to {len(names) - 1}"
        )


def _regression(scores: Sequence[float], label: Any) -> Measure:
    targets = _numbers(label, len(scores))
    loss = fmean((score - target) ** 2 for score, target in zip(scores, targets, strict=True))
    gold, reply = (each if len(each) > 1 else each[0] for each in (targets, list(scores)))
    return Measure(loss, 1, {}, gold, reply)


def _binary(score: float, label: Any) -> Measure:
    """One output under a sigmoid, as a cross-encoder has."""
    [target] = _numbers(label, 1)
    if not 0 <= target <= 1:
        raise ValueError(f"the model gives one probability, so its label must be from 0 to 1, not {target:g}")
    loss = target * _softplus(-score) + (1 - target) * _softplus(score)
    return Measure(loss, 1, {ACCURACY: (score > 0) == (target > 0.5)}, target, math.exp(-_softplus(-score)))


def _numbers(label: Any, count: int) -> list[float]:
    with suppress(TypeError, ValueError, OverflowError):
        numbers = [*map(float, label if isinstance(label, list) else [label])]
        if len(numbers) == count and all(map(math.isfinite, numbers)):
            return numbers
    raise ValueError(f"its label must be a number for each of the model's outputs, not {reprlib.repr(label)}")


def _softplus(value: float) -> float:
    return max(value, 0) + math.log1p(math.exp(-abs(value)))
