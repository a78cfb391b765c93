"""A draft model's record on one sequence: its latest guesses, and how often such guesses are right."""

import math

from tokenwire_server.engine.speculation.prompt_lookup import BEST_CHANCE

_FIRST_CHANCE, _FIRST_CONFIDENCE = 0.6, 0.5
_LEARNING_RATE = 0.08
# While it rests it learns nothing, so its chance drifts back this fast, until it is tried again.
_RECOVERY_RATE = 0.01


class DraftState:
    def __init__(self) -> None:
        self.computed = 0  # the tokens that are in the draft model's cache
        self.tokens: list[int] = []  # this step's
        self._start = 0  # their position
        self._confidences: list[float] = []  # the draft model's own probability for each
        self._chances: list[float] = []  # that each is right, with all before it
        # Running means over the guesses that were put to the test.
        self._chance, self._confidence = _FIRST_CHANCE, _FIRST_CONFIDENCE

    def begin_step(self, tokens: list[int]) -> float:
        """Score the last guesses against the sequence's tokens. Returns the chance of the next."""
        if not self.tokens:
            self._chance += _RECOVERY_RATE * max(0, _FIRST_CHANCE - self._chance)
        right = 0
        for guess, confidence, token_id in zip(
            self.tokens, self._confidences, tokens[self._start :], strict=False
        ):
            self._chance += _LEARNING_RATE * ((guess == token_id) - self._chance)
            self._confidence += _LEARNING_RATE * (confidence - self._confidence)
            if guess != token_id:
                break
            right += 1
        # Its cache holds wrong guesses beyond those, and the last token is read again for its logits.
        self.computed = min(self.computed, self._start + right, len(tokens) - 1)
        self.tokens, self._confidences, self._chances, self._start = [], [], [], len(tokens)
        return self._chance

    def add(self, token_id: int, confidence: float) -> float:
        """Note a guess. Returns the chance that one more would count."""
        confidence = confidence if confidence > 0 else 0  # not NaN
        chance = min(BEST_CHANCE, confidence * self._chance / max(self._confidence, 1e-6))
        self.tokens.append(token_id)
        self._confidences.append(confidence)
        self._chances.append(chance * (self._chances or [1])[-1])
        return self._chances[-1] * self._chance

    def likely(self, least_chance: float) -> list[int]:
        """The guesses that are worth a row of the served model's step."""
        return self.tokens[: sum(chance > least_chance for chance in self._chances)]

    def give_up(self) -> None:
        self.tokens, self._chance = [], math.nan  # which no comparison passes
