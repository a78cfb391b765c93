"""Admission control: the limit on running and queued requests, shared fairly among tenants."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire_server.api.errors import OverloadedError, RequestError, UnreadError
from tokenwire_server.serving.mailbox import Mailbox

LEAST_UNREAD = 64


class Admission:
    """The open calls. Each holds a slot until its reply is generated, so a slow reader holds none."""

    def __init__(self) -> None:
        self.open: dict[Mailbox, str] = {}  # with their tenants, oldest first
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def unfinished(self) -> int:
        return sum(not mailbox.finished for mailbox in self.open)

    @contextmanager
    def admit(self, tenant: str, max_running: int, max_queued: int) -> Iterator[Mailbox]:
        slots = max_running + max_queued
        if len(self.open) >= slots:
            if self.unfinished >= slots:
                self._displace(
                    tenant, f"the server is full, with {max_running} requests running and {max_queued} queued"
                )
            self._drop_unread(max(slots, LEAST_UNREAD))
        mailbox = Mailbox()
        self.open[mailbox] = tenant
        self.idle.clear()
        try:
            yield mailbox
        finally:
            mailbox.close()
            self.open.pop(mailbox, None)
            if not self.open:
                self.idle.set()

    def end_all(self, error: RequestError) -> None:
        for mailbox in self.open:
            mailbox.put(error)

    def _displace(self, tenant: str, full: str) -> None:
        """End the newest waiting call of the tenant that holds the most, or else refuse the newcomer."""
        held = Counter(other for mailbox, other in self.open.items() if not mailbox.finished)
        waiting = (mailbox for mailbox in reversed(self.open) if mailbox.is_waiting)
        newest = max(waiting, key=lambda mailbox: held[self.open[mailbox]], default=None)
        # Displace only a tenant with at least two more calls. With one more, the two would just swap.
        if not newest or held[self.open[newest]] < held[tenant] + 2:
            raise OverloadedError(full)
        self._discard(newest, OverloadedError(f"{full}, and this call's place went to a caller with fewer"))

    def _drop_unread(self, most: int) -> None:
        """Unread replies take memory, so they are bounded too. The tenant with the most loses its oldest."""
        unread = [mailbox for mailbox in self.open if mailbox.finished]
        while len(unread) > most:
            held = Counter(map(self.open.__getitem__, unread))
            unread.remove(oldest := max(unread, key=lambda mailbox: held[self.open[mailbox]]))
            self._discard(oldest, UnreadError("the reply was left unread for too long, and has been dropped"))

    def _discard(self, mailbox: Mailbox, error: RequestError) -> None:
        mailbox.discard(error)
        del self.open[mailbox]
