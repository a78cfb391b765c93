"""What one model made of one example, and the names of the figures."""

from dataclasses import dataclass, field
from typing import Any

LOSS = "loss"
EXACT_MATCH = "exact_match"
ACCURACY = "accuracy"
PREFERENCE_ACCURACY = "preference_accuracy"
REWARD_ACCURACY = "reward_accuracy"
FIGURES = (LOSS, EXACT_MATCH, ACCURACY, PREFERENCE_ACCURACY, REWARD_ACCURACY)


@dataclass(frozen=True, slots=True)
class Measure:
    loss_sum: float  # over the gold reply's tokens
    tokens: int  # 1 for a classifier, whose loss is a mean over examples
    figures: dict[str, float] = field(default_factory=dict)  # all but the loss; higher is better
    gold: Any = None  # a text, a label, a list of labels or a number
    reply: Any = None  # of the same type; None if the model was asked for none
    margin: float = 0.0  # by how much it prefers the chosen reply of a pair
