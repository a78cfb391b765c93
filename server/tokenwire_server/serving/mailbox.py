"""Carries jobs' output from a backend's threads to the event loop. The sender never waits."""

import asyncio
from collections import deque
from typing import cast

from tokenwire_server.api.errors import RequestError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.job import Job

# Keeps a merged message, top logprobs and all, well under the 4 MiB that gRPC clients accept by default.
_MAX_MERGED_TOKENS = 256


class Doorbell:
    """Wakes the loop once for all of a step's chunks. Each wake-up is a system call that gives up the GIL."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[asyncio.Event] = deque()
        self._rung = False

    def ring(self, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._rung:
            self._rung = True
            self._loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._rung = False  # first, so that an event added from now on is either seen below or rings again
        while self._events:
            self._events.popleft().set()


class Mailbox:
    """One job's output."""

    def __init__(self, doorbell: Doorbell) -> None:
        self._doorbell = doorbell
        self._items: deque[Chunk | RequestError] = deque()
        self._filled = asyncio.Event()
        self.finished = False  # whether the last item has come
        self.job: Job | None = None

    def put(self, item: Chunk | RequestError) -> None:
        # First, so that the slot is free before the caller hears of the end and calls again.
        if isinstance(item, RequestError) or item.summary is not None:
            self.finished = True
        self._items.append(item)
        self._doorbell.ring(self._filled)

    def drop_job(self) -> None:
        """Stop the work, and let go of its prompt and its adapter."""
        if self.job:
            self.job.cancel()
        self.job = None

    def discard(self, error: RequestError) -> None:
        """Free what has not been read. The reader gets the error in its place."""
        self.drop_job()
        self._items = deque([error])
        self._filled.set()

    async def take(self) -> Chunk:
        """The waiting chunks as one, so that a slow reader gets fewer and larger messages."""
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
