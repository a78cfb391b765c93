"""The one estimate of which draft tokens pay for their rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenwire_server.engine.sequence import Sequence
from tokenwire_server.engine.speculation.draft import Draft

_ROUNDS = 3  # of trimming; a further one hardly moves the rate


@dataclass(frozen=True)
class StepCost:
    """A step takes the time of its rows, plus `fixed_rows` more for reading the weights once.

    A draft token pays if it raises the step's rate of accepted tokens over time.
    """

    fixed_rows: float

    def least_chance(self, sequences: int) -> float:
        """The rate of a step without drafts. No less likely token can pay."""
        return sequences / (self.fixed_rows + sequences)

    def trimmed(
        self, drafts: Mapping[Sequence, Draft], sequences: int, is_recurrent: bool
    ) -> tuple[dict[Sequence, Draft], float]:
        """Each draft as far as it pays, and the step's rate. Likely tokens raise that bar for the others."""
        rows = {sequence: _rows(sequence, draft, is_recurrent) for sequence, draft in drafts.items()}
        rate, kept = self.least_chance(sequences), dict[Sequence, Draft]()
        for _ in range(_ROUNDS):
            gained, spent, kept = float(sequences), self.fixed_rows + sequences, {}
            for sequence, (tokens, chances) in drafts.items():
                if count := _best_count(chances, rows[sequence], rate):
                    kept[sequence] = Draft(tokens[:count], chances[:count])
                    gained, spent = gained + sum(chances[:count]), spent + sum(rows[sequence][:count])
            rate = gained / spent
        return kept, rate


CPU = StepCost(6)
GPU = StepCost(96)


def _rows(sequence: Sequence, draft: Draft, is_recurrent: bool) -> list[float]:
    """The expected cost of each draft token. A hybrid that rejects one repeats the rows before it."""
    if not is_recurrent:
        return [1.0] * len(draft.tokens)
    pairs = enumerate(zip([1.0, *draft.chances], draft.chances, strict=False), sequence.tokens_to_compute)
    return [1 + (reached - accepted) * before for before, (reached, accepted) in pairs]


def _best_count(chances: list[float], rows: list[float], rate: float) -> int:
    profit, best, best_count = 0.0, 0.0, 0
    for count, (chance, cost) in enumerate(zip(chances, rows, strict=True), 1):
        if (profit := profit + chance - rate * cost) > best:
            best, best_count = profit, count
    return best_count
