"""A fixed table that remembers, for each context, the usual outcome and how often it came."""

from array import array

SLOTS = 2**18
_MEMORY = 32  # outcomes; older ones fade, so that the table follows a change in the traffic
_PRIOR_TRIALS = 3  # the weight of a prior


class Tally:
    """A context is a 64-bit hash. It has one possible slot, and takes that from whichever was there."""

    def __init__(self) -> None:
        self._keys, self._outcomes = array("q", [0]) * SLOTS, array("i", [0]) * SLOTS
        self._hits, self._seen = array("f", [0.0]) * SLOTS, array("f", [0.0]) * SLOTS

    def get(self, key: int) -> tuple[int, float, float] | None:
        """The usual outcome, how often it came, and how often the context did."""
        slot = key % SLOTS
        return (self._outcomes[slot], self._hits[slot], self._seen[slot]) if self._keys[slot] == key else None

    def vote(self, key: int, outcome: int) -> None:
        """Count an outcome. It replaces the usual one if that has come in under a third of the cases."""
        usual, hits, seen = self.get(key) or (outcome, 0.0, 0.0)
        if usual != outcome and 3 * hits <= seen + 1:
            usual, hits = outcome, 0.0
        self._store(key, usual, hits + (usual == outcome), seen + 1)

    def rate(self, key: int, prior: float) -> float:
        """The share of trials that succeeded, which starts at `prior`."""
        _, hits, seen = self.get(key) or (0, 0.0, 0.0)
        return (hits + _PRIOR_TRIALS * prior) / (seen + _PRIOR_TRIALS)

    def trial(self, key: int, succeeded: bool) -> None:
        _, hits, seen = self.get(key) or (0, 0.0, 0.0)
        self._store(key, 0, hits + succeeded, seen + 1)

    def _store(self, key: int, outcome: int, hits: float, seen: float) -> None:
        if seen > _MEMORY:
            hits, seen = hits * _MEMORY / seen, _MEMORY
        slot = key % SLOTS
        self._keys[slot], self._outcomes[slot], self._hits[slot], self._seen[slot] = key, outcome, hits, seen
