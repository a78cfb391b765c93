"""The draft model's state for one sequence: its latest draft tokens, and their acceptance rate."""

from tokenwire_server.engine.speculation.draft import BEST_CHANCE, Draft

_FIRST_CHANCE, _FIRST_CONFIDENCE = 0.6, 0.5
_LEARNING_RATE = 0.08
# Without drafts the acceptance rate gets no samples, so it drifts back this fast until drafting resumes.
_RECOVERY_RATE = 0.01


class DraftState:
    def __init__(self) -> None:
        self.computed = 0  # the tokens that are in the draft model's cache
        self.tokens: list[int] = []  # this step's draft
        self._start = 0  # the position of the draft's first token
        self._confidences: list[float] = []  # the draft model's own probability for each
        self._chances: list[float] = []  # that each is accepted, with all before it
        # Moving averages of the acceptance rate and the confidence, over the verified draft tokens.
        self._chance, self._confidence = _FIRST_CHANCE, _FIRST_CONFIDENCE

    def begin_step(self, tokens: list[int]) -> float:
        """Compare the last draft with the sequence's tokens. Returns the expected acceptance rate."""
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
        # Rewind the draft model's cache past rejected tokens, and past the last one, whose logits it needs.
        self.computed = min(self.computed, self._start + right, len(tokens) - 1)
        self.tokens, self._confidences, self._chances, self._start = [], [], [], len(tokens)
        return self._chance

    def add(self, token_id: int, confidence: float) -> float:
        """Add a draft token. Returns the chance that one more would be accepted."""
        chance = min(BEST_CHANCE, confidence * self._chance / max(self._confidence, 1e-6))
        self.tokens.append(token_id)
        self._confidences.append(confidence)
        self._chances.append(chance * (self._chances or [1])[-1])
        return self._chances[-1] * self._chance

    def likely(self, least_chance: float) -> Draft:
        """The draft tokens that are likely enough to be worth a row of the served model's step."""
        count = sum(chance > least_chance for chance in self._chances)
        return Draft(self.tokens[:count], self._chances[:count])
