"""--max-buffer-bytes: one bound on the memory of all requests and replies, on every transport."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

from tokenwire_server.api.errors import OverloadedError, RequestError, TooLargeError
from tokenwire_server.serving.memory.quotas import Quotas

_Result = TypeVar("_Result")
# Headroom that each call reserves beyond its use. It covers a read buffer, and lets a stream that is
# being read continue when its principal's quota is used up.
_SPARE_BYTES = 64 * 2**10
# Converting data that takes more memory than this can last long enough to delay a health probe.
_LARGE_BYTES = 128 * 2**10


class _Locks:
    """The locks on which one principal's calls wait for each other, and never for another principal's."""

    def __init__(self) -> None:
        self.thread = asyncio.Lock()
        self.next_read = asyncio.Lock()
        self.reads = 0
        self.read_ended = asyncio.Event()


class Buffers:
    """The memory that all calls share."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.quotas = Quotas(total)
        self.lock = threading.Lock()  # large requests are counted on the threads that parse them
        self._locks: WeakValueDictionary[str, _Locks] = WeakValueDictionary()

    def locks_of(self, principal: str) -> _Locks:
        return self._locks.get(principal) or self._locks.setdefault(principal, _Locks())


class MemoryAccount:
    """Counts a call's memory. This base class counts nothing, for work such as the warm-up."""

    def take(self, size: int, what: str) -> None:
        """Count `size` more bytes, or raise the error that ends the call."""

    def give_back(self, size: int) -> None: ...

    @contextmanager
    def borrowed(self, size: int, what: str) -> Iterator[None]:
        self.take(size, what)
        try:
            yield
        finally:
            self.give_back(size)


class Reservation(MemoryAccount):
    """One call's reservation from its principal's quota. It counts only while `open` is entered."""

    def __init__(self) -> None:
        self._buffers: Buffers | None = None
        self._used = self._reserved = 0

    @contextmanager
    def open(self, buffers: Buffers, principal: str) -> Iterator[None]:
        self._buffers, self._principal, self._locks = buffers, principal, buffers.locks_of(principal)
        try:
            self.take(0, "the call")
            yield
        finally:
            with buffers.lock:
                self._buffers = None
                buffers.quotas.give_back(principal, self._reserved)

    def take(self, size: int, what: str) -> None:
        if refusal := self.try_take(size, what):
            raise refusal

    def try_take(self, size: int, what: str) -> RequestError | None:
        """Count `size` more bytes, or return the error that ends the call. Any thread may call this."""
        if (buffers := self._buffers) is None:
            return None
        with buffers.lock:
            if self._buffers is None:
                return None
            used = self._used + size
            if buffers.quotas.take(self._principal, used + _SPARE_BYTES - self._reserved):
                self._reserved = used + _SPARE_BYTES
            elif used >= self._reserved:
                return _refusal(what, used + _SPARE_BYTES, buffers.total // 2)
            self._used = used
        return None

    def give_back(self, size: int) -> None:
        if (buffers := self._buffers) is None:
            return
        with buffers.lock:
            self._used -= size
            if self._buffers and (excess := self._reserved - self._used - _SPARE_BYTES) > 0:
                buffers.quotas.give_back(self._principal, excess)
                self._reserved -= excess

    @asynccontextmanager
    async def reading(self, most: int) -> AsyncIterator[None]:
        """Borrow room for a request whose size is not known until it has been read.

        Most requests are small, so a principal's reads queue up rather than exhaust its quota.
        """
        assert self._buffers
        locks, quotas = self._locks, self._buffers.quotas
        async with locks.next_read:
            while locks.reads and 2 * (quotas.held[self._principal] + most) > quotas.free - most:
                locks.read_ended.clear()
                await locks.read_ended.wait()
        with self.borrowed(most, "the request"):
            locks.reads += 1
            try:
                yield
            finally:
                locks.reads -= 1
                locks.read_ended.set()

    async def convert(self, work: Callable[[], _Result], size: int | None = None) -> _Result:
        """Parse or serialize: small data in place, and large data on the principal's one thread.

        `size` is the data's memory, and by default all that the call holds.
        """
        if (self._used if size is None else size) <= _LARGE_BYTES:
            return work()
        async with self._locks.thread:
            running = asyncio.get_running_loop().run_in_executor(None, work)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                # A thread cannot be stopped, so keep the lock and the memory until it ends.
                await asyncio.gather(running, return_exceptions=True)
                raise
            finally:
                del running  # an error's traceback holds this frame, which would close a reference cycle


def _refusal(what: str, size: int, limit: int) -> RequestError:
    if size > limit:
        return TooLargeError(
            f"{what} would take more than {limit} bytes of memory, which is the limit for one call"
        )
    return OverloadedError(
        f"there is no memory for {what}: this caller's open calls hold its share of the server's buffers"
    )
