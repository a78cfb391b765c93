"""Admission control: the limit on running and queued requests."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire_server.api.errors import OverloadedError, RequestError, UnreadError
from tokenwire_server.serving.mailbox import LoopWaker, Mailbox

_RETRY_SECONDS = 1.0
_LEAST_UNREAD = 64


class Admission:
    """The open calls. Each holds a slot until its reply is generated, so a slow reader holds none."""

    def __init__(self) -> None:
        self.open: dict[Mailbox, None] = {}  # oldest first
        self._waker = LoopWaker()
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def unfinished(self) -> int:
        return sum(not mailbox.finished for mailbox in self.open)

    @contextmanager
    def admit(self, max_running: int, max_queued: int) -> Iterator[Mailbox]:
        slots = max_running + max_queued
        if len(self.open) >= slots:
            unread = [mailbox for mailbox in self.open if mailbox.finished]
            if len(self.open) - len(unread) >= slots:
                raise OverloadedError(
                    f"the server is full, with {max_running} requests running and {max_queued} queued",
                    _RETRY_SECONDS,
                )
            # Unread replies take memory, so they have a bound of their own.
            for mailbox in unread[: -max(slots, _LEAST_UNREAD)]:
                mailbox.discard(UnreadError("the reply was left unread for too long, and has been dropped"))
                del self.open[mailbox]
        mailbox = Mailbox(self._waker)
        self.open[mailbox] = None
        self.idle.clear()
        try:
            yield mailbox
        finally:
            mailbox.drop_job()
            self.open.pop(mailbox, None)
            if not self.open:
                self.idle.set()

    def end_all(self, error: RequestError) -> None:
        for mailbox in self.open:
            mailbox.put(error)
