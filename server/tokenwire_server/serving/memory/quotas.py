"""Divides a resource among principals (keys, or else hosts), so that none can take it all."""

from collections import Counter


class Quotas:
    """A pool in which a principal may hold no more than it leaves free: half, if it is alone.

    This is the dynamic threshold of a switch's shared buffer. It needs no count of the principals.
    """

    def __init__(self, total: int) -> None:
        self.free = total
        self.held: Counter[str] = Counter()

    def take(self, principal: str, amount: int) -> bool:
        if self.held[principal] + amount > self.free - amount:
            return False
        self.free -= amount
        self.held[principal] += amount
        return True

    def give_back(self, principal: str, amount: int) -> None:
        self.free += amount
        self.held[principal] -= amount
        if not self.held[principal]:
            del self.held[principal]
