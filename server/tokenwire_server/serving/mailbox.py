"""Carries jobs' output from a backend's threads to the event loop. The sender never blocks."""

import asyncio
from collections import deque
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar, cast

from tokenwire_server.api.errors import RequestError
from tokenwire_server.api.reply import Chunk

_Result = TypeVar("_Result")
# Keeps a merged message, top logprobs and all, well under the 4 MiB that gRPC clients accept by default.
_MAX_MERGED_TOKENS = 256


class Cancellable(Protocol):
    """A call's work in a backend: one job, or one for each of its inputs."""

    @property
    def has_started(self) -> bool: ...

    def cancel(self) -> None: ...


class LoopWaker:
    """Sets asyncio events from other threads, with one wake-up of the loop for all of a step's chunks.

    Each wake-up is a system call that releases the GIL.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[asyncio.Event] = deque()
        self._scheduled = False

    def wake(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon_threadsafe(self._set_events)

    def _set_events(self) -> None:
        self._scheduled = (
            False  # first, so that an event added from now on is seen below or wakes the loop again
        )
        while self._events:
            self._events.popleft().set()


class Mailbox:
    """The queue of one job's chunks, from the backend to the call that reads them."""

    def __init__(self, waker: LoopWaker) -> None:
        self._waker = waker
        self._items: deque[Chunk | RequestError] = deque()
        self._filled = asyncio.Event()
        self.finished = False  # whether the last item has come
        self.job: Cancellable | None = None
        self.dropped = False  # whether the call has ended, for the threads that still work on it
        self._preparing: asyncio.Future[Any] | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the model has yet to begin on the request."""
        return not self.finished and not (self.job and self.job.has_started)

    async def prepared(self, work: Future[_Result]) -> _Result:
        """Wait for work on a thread. If the call is discarded meanwhile, its error comes at once."""
        self._preparing = asyncio.wrap_future(work)
        try:
            result: _Result = await self._preparing
        except asyncio.CancelledError:
            if not self.dropped or cast(asyncio.Task[Any], asyncio.current_task()).cancelling():
                raise
        finally:
            self._preparing = None
        if self.dropped:
            raise cast(RequestError, self._items.popleft())
        return result

    def put(self, item: Chunk | RequestError) -> None:
        if self.dropped:
            return
        # Set first, so that the slot is free before the caller sees the end and sends another request.
        if isinstance(item, RequestError) or item.summary is not None:
            self.finished = True
        self._items.append(item)
        self._waker.wake(self._filled)

    def drop_job(self) -> None:
        """Cancel the job, and release its prompt and its adapter."""
        if self.job:
            self.job.cancel()
        self.job, self.dropped = None, True
        if self._preparing:
            self._preparing.cancel()

    def discard(self, error: RequestError) -> None:
        """Free what has not been read. The reader gets the error in its place."""
        self.drop_job()
        self._items = deque([error])
        self._filled.set()

    async def take(self) -> Chunk:
        """Wait for output and merge the queued chunks, so that a slow reader gets fewer, larger messages."""
        while not self._items:
            self._filled.clear()
            await self._filled.wait()
        if isinstance(self._items[0], RequestError):
            raise cast(RequestError, self._items.popleft())
        chunks: list[Chunk] = []
        tokens = 0
        while self._items and tokens < _MAX_MERGED_TOKENS and isinstance(chunk := self._items[0], Chunk):
            self._items.popleft()
            chunks.append(chunk)
            tokens += len(chunk.token_ids) + len(chunk.prompt_logprobs)
        return chunks[0] if len(chunks) == 1 else Chunk.join(chunks)
