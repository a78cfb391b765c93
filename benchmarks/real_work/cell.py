"""One task at one number of callers: the systems' turns, and the figures that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.real_work.callers import Ask, Reply, Turn, take_turn
from benchmarks.real_work.tasks.task import Example

OURS = "tokenwire"
PLAIN = "tokenwire --speculation off"
# A mode of the peer that is this much slower than its best one sits out the later rounds.
_DROPPED_AT = 1.15


def lead(ours: Sequence[Turn], theirs: Sequence[Turn]) -> float:
    """The lower of the ratios of requests a second and of output tokens a second, on the same inputs.

    Two quantizations give replies of slightly different lengths. The first ratio favours the shorter replies
    and the second the longer ones, so the ratio at equal lengths lies between them.
    """
    requests = _seconds(theirs) / _seconds(ours)
    return min(requests, requests * output_tokens(ours) / output_tokens(theirs))


def _seconds(turns: Sequence[Turn]) -> float:
    return sum(turn.seconds for turn in turns)


def output_tokens(turns: Sequence[Turn]) -> int:
    return sum(reply.output_tokens for turn in turns for reply in turn.replies)


def require_same_bits(examples: Sequence[Example], ours: Sequence[Reply], plain: Sequence[Reply]) -> None:
    for example, one, other in zip(examples, ours, plain, strict=True):
        if one != other:
            raise SystemExit(f"speculation changed the reply to {example.text!r}:\n{one}\n{other}")


@dataclass
class Cell:
    callers: int
    examples: list[Example] = field(default_factory=list)
    turns: dict[str, list[Turn]] = field(default_factory=dict)  # by system, then round

    def run_round(self, systems: Mapping[str, Ask], examples: Sequence[Example]) -> dict[str, Turn]:
        """Every system gets the same examples. Their order turns round, so that a drift favours none."""
        names = [OURS, *self._contenders(), PLAIN] if self.turns else list(systems)
        order = reversed(names) if len(self.turns.get(OURS, ())) % 2 else names
        turns = {name: take_turn(systems[name], examples, self.callers) for name in order}
        require_same_bits(examples, turns[OURS].replies, turns[PLAIN].replies)
        if len({tuple(reply.prompt_tokens for reply in turn.replies) for turn in turns.values()}) > 1:
            raise SystemExit("the systems made prompts of different lengths from the same messages")
        self.examples += examples
        for name, turn in turns.items():
            self.turns.setdefault(name, []).append(turn)
        return turns

    def _leads(self) -> dict[str, float]:
        """Over each mode of the peer that has run every round."""
        ours = self.turns[OURS]
        return {
            name: lead(ours, turns)
            for name, turns in self.turns.items()
            if name not in (OURS, PLAIN) and len(turns) == len(ours)
        }

    def _contenders(self) -> list[str]:
        leads = self._leads()
        return [name for name, value in leads.items() if value < _DROPPED_AT * min(leads.values())]

    @property
    def best_peer(self) -> str:
        leads = self._leads()
        return min(leads, key=leads.__getitem__)

    def replies(self, system: str) -> list[Reply]:
        return [reply for turn in self.turns[system] for reply in turn.replies]

    def requests_per_second(self, system: str) -> float:
        return len(self.replies(system)) / _seconds(self.turns[system])
