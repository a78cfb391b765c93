"""The queue in which tenants take turns, used wherever requests wait."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class FairQueue(Generic[_Item]):
    """A FIFO for each tenant. The tenant that holds the least goes next, and ties go round-robin."""

    def __init__(self, tenant_of: Callable[[_Item], str]) -> None:
        self._tenant_of = tenant_of
        self._queues: dict[str, deque[_Item]] = {}  # the most recently served tenant is last

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[_Item]:
        return chain.from_iterable(self._queues.values())

    def append(self, item: _Item) -> None:
        self._queues.setdefault(self._tenant_of(item), deque()).append(item)

    def put_back(self, item: _Item) -> None:
        """Put a preempted item at the front of its tenant's queue."""
        self._queues.setdefault(self._tenant_of(item), deque()).appendleft(item)

    def head(self, held: Counter[str]) -> _Item | None:
        """The next item, given how much each tenant holds."""
        return self._queues[min(self._queues, key=held.__getitem__)][0] if self._queues else None

    def take(self, item: _Item) -> None:
        """Remove an item, and move its tenant to the back of the round-robin."""
        tenant = self._tenant_of(item)
        queue = self._queues.pop(tenant)
        queue.remove(item)
        if queue:
            self._queues[tenant] = queue

    def drop(self, is_over: Callable[[_Item], bool]) -> None:
        if any(map(is_over, self)):
            queues = {
                tenant: deque(item for item in queue if not is_over(item))
                for tenant, queue in self._queues.items()
            }
            self._queues = {tenant: queue for tenant, queue in queues.items() if queue}
