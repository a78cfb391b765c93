"""Holds what the engine process has sent for a call, until the call reads it."""

import asyncio
from collections import deque
from typing import Any, cast

from tokenwire_server.api.errors import RequestError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.serving.link.client import RemoteCall
from tokenwire_server.serving.link.messages import Answer

# Keeps a merged message, top logprobs and all, well under the 4 MiB that gRPC clients accept by default.
MAX_MERGED_TOKENS = 256


class Mailbox:
    """The queue of one call's answers and chunks. It belongs to the event loop."""

    def __init__(self) -> None:
        self._items: deque[Chunk | Answer | RequestError] = deque()
        self._filled = asyncio.Event()
        self.finished = False  # whether the last item has come
        self.remote: RemoteCall | None = None
        self._closed = False

    @property
    def is_waiting(self) -> bool:
        """Whether the model has yet to begin on the request."""
        return not self.finished and not (self.remote and self.remote.has_started)

    def put(self, item: Chunk | Answer | RequestError) -> None:
        if self._closed:
            return
        # Finish on arrival, so that the slot is free before the caller sees the end and sends again.
        if isinstance(item, RequestError) or (isinstance(item, Chunk) and item.summary is not None):
            self.finished = True
        self._items.append(item)
        self._filled.set()

    def close(self) -> None:
        """Cancel the call's work, and take no more items."""
        if self.remote:
            self.remote.cancel()
        self.remote, self._closed = None, True

    def discard(self, error: RequestError) -> None:
        """Free what has not been read. The reader gets the error in its place."""
        self.close()
        self._items = deque([error])
        self._filled.set()

    def raise_if_failed(self) -> None:
        if self._items and isinstance(self._items[0], RequestError):
            raise cast(RequestError, self._items.popleft())

    async def answer(self) -> Any:
        await self._wait()
        return cast(Answer, self._items.popleft()).value

    async def take(self) -> Chunk:
        """Wait for output and merge the queued chunks, so that a slow reader gets fewer, larger messages."""
        await self._wait()
        chunks: list[Chunk] = []
        tokens = 0
        while self._items and tokens < MAX_MERGED_TOKENS and isinstance(chunk := self._items[0], Chunk):
            self._items.popleft()
            chunks.append(chunk)
            tokens += len(chunk.token_ids) + len(chunk.prompt_logprobs)
        return chunks[0] if len(chunks) == 1 else Chunk.join(chunks)

    async def _wait(self) -> None:
        while not self._items:
            self._filled.clear()
            await self._filled.wait()
        self.raise_if_failed()
