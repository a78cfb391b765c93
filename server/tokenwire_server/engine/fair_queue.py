"""The queue in which tenants take turns. Every place where requests wait uses it."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class FairQueue(Generic[_Item]):
    """Each tenant has a line of its own. The one that holds the least goes next, and equals go in turn."""

    def __init__(self, tenant_of: Callable[[_Item], str]) -> None:
        self._tenant_of = tenant_of
        self._lines: dict[str, deque[_Item]] = {}  # the one that was served last is last

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[_Item]:
        return chain.from_iterable(self._lines.values())

    def append(self, item: _Item) -> None:
        self._lines.setdefault(self._tenant_of(item), deque()).append(item)

    def put_back(self, item: _Item) -> None:
        """Put it at the front of its tenant's line."""
        self._lines.setdefault(self._tenant_of(item), deque()).appendleft(item)

    def head(self, held: Counter[str]) -> _Item | None:
        """Whose turn it is, given how much each tenant holds."""
        return self._lines[min(self._lines, key=held.__getitem__)][0] if self._lines else None

    def take(self, item: _Item) -> None:
        """Take it out, which uses its tenant's turn."""
        tenant = self._tenant_of(item)
        line = self._lines.pop(tenant)
        line.remove(item)
        if line:
            self._lines[tenant] = line

    def drop(self, is_over: Callable[[_Item], bool]) -> None:
        if any(map(is_over, self)):
            lines = {
                tenant: deque(item for item in line if not is_over(item))
                for tenant, line in self._lines.items()
            }
            self._lines = {tenant: line for tenant, line in lines.items() if line}
