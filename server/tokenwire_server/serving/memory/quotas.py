"""Divides a resource among callers, so that none of them can take it all."""

from collections import Counter


class Shares:
    """A pool in which a caller may hold no more than it leaves free: half, if it is alone.

    This is the dynamic threshold of a switch's shared buffer. It needs no count of the callers.
    """

    def __init__(self, total: int) -> None:
        self.free = total
        self.held: Counter[str] = Counter()

    def take(self, caller: str, amount: int) -> bool:
        if self.held[caller] + amount > self.free - amount:
            return False
        self.free -= amount
        self.held[caller] += amount
        return True

    def give_back(self, caller: str, amount: int) -> None:
        self.free += amount
        self.held[caller] -= amount
        if not self.held[caller]:
            del self.held[caller]
