"""Submits a job and blocks until its whole reply is there, for start-up and --check."""

from collections.abc import Callable
from queue import SimpleQueue

from tokenwire_server.api.errors import RequestError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.job import Deliver, Job
from tokenwire_server.engine.backend import Backend


class BlockingJob:
    def __init__(self, backend: Backend, make_job: Callable[[Deliver], Job]) -> None:
        self._delivered: SimpleQueue[Chunk | RequestError] = SimpleQueue()
        self.job = make_job(self._delivered.put)
        backend.submit(self.job)

    def reply(self) -> Chunk:
        chunks: list[Chunk] = []
        while not (chunks and chunks[-1].summary):
            if isinstance(item := self._delivered.get(), RequestError):
                raise item
            chunks.append(item)
        return Chunk.join(chunks)
