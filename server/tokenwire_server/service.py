"""What every transport calls: admit a request, prepare it, stream its chunks, and cancel it on leaving."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass

from tokenwire_server.backends.backend import Backend
from tokenwire_server.catalog import Catalog
from tokenwire_server.errors import OverloadedError, UnavailableError
from tokenwire_server.mailbox import Doorbell, Mailbox
from tokenwire_server.reply import Chunk, ModelInfo, Tokenized
from tokenwire_server.request import Input, RawRequest

_RETRY_SECONDS = 1.0
# Tokenizing takes much memory, so few do it at once; two, so that one long prompt blocks nobody.
_TOKENIZER_THREADS = 2


@dataclass(frozen=True)
class Deployment:
    """A model that is ready to serve."""

    catalog: Catalog
    backend: Backend
    info: ModelInfo


class Service:
    """Lives on the event loop. It exists before its model does, so that the port can open at once."""

    def __init__(self) -> None:
        self.deployment: Deployment | None = None
        self._draining = False
        self._open: set[Mailbox] = set()
        self._doorbell = Doorbell()
        self._idle = asyncio.Event()
        self._idle.set()
        self._tokenizers = ThreadPoolExecutor(_TOKENIZER_THREADS, thread_name_prefix="tokenize")

    def info(self) -> ModelInfo:
        return self._ready().info

    def catalog(self) -> Catalog:
        return self._ready().catalog

    async def tokenize(self, source: Input, adapter: str) -> Tokenized:
        policy = self.catalog().policy(adapter)
        with self._admitted():
            return await asyncio.wrap_future(self._tokenizers.submit(policy.tokenize, source))

    async def generate(self, raw: RawRequest) -> Chunk:
        async with aclosing(self.stream(raw)) as chunks:
            return Chunk.join([chunk async for chunk in chunks])

    async def stream(self, raw: RawRequest) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling the task that reads it, stops the work."""
        deployment = self._ready()
        policy = deployment.catalog.policy(raw.adapter)
        with self._admitted() as mailbox:
            preparing = self._tokenizers.submit(policy.prepare, raw, mailbox.put)
            job = await asyncio.wrap_future(preparing)
            try:
                deployment.backend.submit(job)
                while (chunk := await mailbox.take()).summary is None:
                    yield chunk
            finally:
                job.cancel()
        # The place is free before the caller hears of the end, so its next call cannot find it taken.
        yield chunk

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and end the rest."""
        self._draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)
        for mailbox in self._open:
            mailbox.put(UnavailableError("the server shut down before the reply was finished"))
        self._tokenizers.shutdown(wait=False)

    def _ready(self) -> Deployment:
        if self._draining:
            raise UnavailableError("the server is shutting down")
        if self.deployment is None:
            raise UnavailableError("the model is still loading")
        return self.deployment

    @contextmanager
    def _admitted(self) -> Iterator[Mailbox]:
        info = self.info()
        running, queued = info.execution.max_running, info.max_queued
        if len(self._open) >= running + queued:
            raise OverloadedError(
                f"the server is full, with {running} requests running and {queued} queued", _RETRY_SECONDS
            )
        mailbox = Mailbox(self._doorbell)
        self._open.add(mailbox)
        self._idle.clear()
        try:
            yield mailbox
        finally:
            self._open.remove(mailbox)
            if not self._open:
                self._idle.set()
