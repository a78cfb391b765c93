"""Streamed replies. However a caller leaves one, the call is cancelled and the server stops its work."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from tokenwire._results import Chunk
from tokenwire._wire.responses import to_chunk
from tokenwire._wire.status import cancelled_error, translated_async_errors, translated_errors


class Stream:
    """The chunks of one reply, from `Client.stream`.

    Leaving a `for` loop or a `with` block, `close()` and dropping the stream all cancel the call. Reading
    on after that raises, so that a part of a reply never passes for the whole.
    """

    def __init__(self, call: Any, client: object) -> None:
        self._call = call
        self._client = client  # a private server ends when its client is dropped

    def __iter__(self) -> Iterator[Chunk]:
        # Iterate through a generator: a loop that exits drops it, and that cancels even a named stream.
        with self:
            while (chunk := next(self, None)) is not None:
                yield chunk

    def __next__(self) -> Chunk:
        try:
            with translated_errors():
                response = next(self._call, None)
        except BaseException:
            self.close()
            raise
        if response is None:
            raise StopIteration
        return to_chunk(response)

    def close(self) -> None:
        """Cancels the call, unless it has ended. Any thread may call this."""
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class AsyncStream:
    """The chunks of one reply, from `AsyncClient.stream`.

    It is cancelled in the same ways as a `Stream`, and with the task that reads it.
    """

    def __init__(self, call: Any, client: object) -> None:
        self._call = call
        self._client = client  # a private server ends when its client is dropped
        self._responses = aiter(call)

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        async with self:
            while (chunk := await anext(self, None)) is not None:
                yield chunk

    async def __anext__(self) -> Chunk:
        if self._call.cancelled():
            raise cancelled_error()
        try:
            with translated_async_errors():
                response = await anext(self._responses, None)
        except BaseException:
            self._call.cancel()
            raise
        if response is None:
            raise StopAsyncIteration
        return to_chunk(response)

    async def close(self) -> None:
        """Cancels the call, unless it has ended."""
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __del__(self) -> None:
        # The call would cancel itself when collected, but it is in a cycle with its own iterator.
        self._call.cancel()
