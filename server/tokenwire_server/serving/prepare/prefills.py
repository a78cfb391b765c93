"""The inputs of one Score, Classify or Embed call, and their way through a backend."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, TypeVar

from tokenwire_server.api.errors import RequestError, UnavailableError
from tokenwire_server.api.image_inputs import PromptImages
from tokenwire_server.api.limits import MAX_INPUT_TOKENS, check_size
from tokenwire_server.api.pooling import Vector
from tokenwire_server.api.prefill import PrefillSummary, Results
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Envelope, Output, Request, Sampling
from tokenwire_server.decoding.job import Deliver
from tokenwire_server.decoding.prefill_job import PrefillJob, Reader
from tokenwire_server.engine.backend import Backend
from tokenwire_server.prompts.texts import Encoded
from tokenwire_server.serving.prepare.generate import RequestPreparer

_Result = TypeVar("_Result")
_UNUSED_SAMPLING, _UNUSED_OUTPUT = Sampling(), Output()


@dataclass(frozen=True, slots=True)
class Prefill:
    """One input, tokenized and checked."""

    encoded: Encoded
    reader: Reader
    encoder_ids: Sequence[int] = ()
    images: PromptImages | None = None


def collected(
    field: str, items: Iterable[_Result], tokens_of: Callable[[_Result], int], is_over: Callable[[], bool]
) -> list[_Result]:
    """A call's inputs as they are tokenized. That stops at the token limit, or when the call ends."""
    found, total = [], 0
    for item in items:
        total += tokens_of(item)
        check_size(field, total, MAX_INPUT_TOKENS, "tokens or more in all")
        if is_over():
            raise UnavailableError("the call has ended")
        found.append(item)
    return found


class _Waves:
    """Submits each wave of jobs when the one before it is done. Any of a backend's threads may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waves: deque[list[PrefillJob]] = deque()
        self._pending = 0
        self._done: Deliver | None = None

    def start(self, waves: Iterable[list[PrefillJob]], backend: Backend, done: Deliver) -> None:
        self._waves, self._backend, self._done = deque(waves), backend, done
        self._submit(self._next_wave())

    def stop(self) -> Deliver | None:
        """Submit no more waves. Only the first call returns `done`, so that the request ends once."""
        with self._lock:
            done, self._done = self._done, None
            self._waves.clear()
        return done

    def __call__(self, item: Chunk | RequestError) -> None:
        wave: list[PrefillJob] = []
        if isinstance(item, Chunk):  # a failed job stays pending, so that its wave never counts as done
            with self._lock:
                self._pending -= 1
                if self._pending:
                    return
                wave = self._next_wave() if self._waves else []
        # Submit outside the lock, because a backend may hold its own lock while it delivers.
        if wave:
            self._submit(wave)
        elif done := self.stop():
            done(item)

    def _next_wave(self) -> list[PrefillJob]:
        self._pending = len(wave := self._waves.popleft())
        return wave

    def _submit(self, wave: list[PrefillJob]) -> None:
        try:
            for job in wave:
                self._backend.submit(job)
        except RequestError as error:
            self(error)


class Prefills(Generic[_Result]):
    """A call's jobs. They go to the backend in waves, so that its queue stays short."""

    def __init__(
        self,
        preparer: RequestPreparer,
        envelope: Envelope,
        inputs: Sequence[Prefill],
        finish: Callable[[list[Vector]], list[_Result]],
        value_count: int,
        overridden: Sequence[str],
        shares_prompt: bool = False,
    ) -> None:
        """`finish` makes results of the jobs' values, of which there will be `value_count` in all."""
        self._envelope, self._fingerprint, self._overridden = envelope, preparer.fingerprint, overridden
        self._finish, self._shares_prompt = finish, shares_prompt
        self._wave_size = preparer.execution.max_running
        self._waves = waves = _Waves()
        self.on_start: Callable[[], None] = lambda: None
        self.value_count = value_count
        self.prompt_tokens = sum(len(each.encoded.token_ids) + len(each.encoder_ids) for each in inputs)
        self.jobs = [PrefillJob(_request(preparer, envelope, each), each.reader, waves) for each in inputs]
        # Sort by length, so that a wave needs the least padding.
        self._by_length = sorted(self.jobs, key=lambda job: len(job.request.prompt_ids))

    def cancel(self) -> None:
        self._waves.stop()
        for job in self.jobs:
            job.cancel()

    def run(self, backend: Backend, done: Deliver) -> None:
        """Start the first wave. `done` gets a chunk once the last has ended, or the first error."""
        jobs = [*self._by_length]
        jobs[0].on_start = self.on_start
        first = [[jobs.pop(0)]] if self._shares_prompt else []  # the others then get a prefix hit
        size = self._wave_size
        rest = (jobs[start : start + size] for start in range(0, len(jobs), size))
        self._waves.start([*first, *rest], backend, done)

    def wait(self, backend: Backend) -> Results[_Result]:
        """Run all jobs and block for their results, for start-up and --check."""
        delivered: SimpleQueue[Chunk | RequestError] = SimpleQueue()
        self.run(backend, delivered.put)
        if isinstance(item := delivered.get(), RequestError):
            raise item
        return self.results()

    def results(self) -> Results[_Result]:
        now, arrival = time.monotonic(), self._envelope.arrival
        summary = PrefillSummary(
            request_id=self._envelope.request_id,
            fingerprint=self._fingerprint,
            prompt_tokens=self.prompt_tokens,
            cached_prompt_tokens=sum(job.cached_tokens for job in self.jobs),
            truncated_prompt_tokens=sum(job.request.truncated_tokens for job in self.jobs),
            queue_seconds=min(job.started or now for job in self.jobs) - arrival,
            total_seconds=now - arrival,
            overridden=self._overridden,
        )
        return Results(self._finish([job.values for job in self.jobs]), summary)


def _request(preparer: RequestPreparer, envelope: Envelope, prefill: Prefill) -> Request:
    return Request(
        envelope=envelope,
        prompt_ids=prefill.encoded.token_ids,
        sampling=_UNUSED_SAMPLING,
        output=_UNUSED_OUTPUT,
        seed=0,
        room=1,
        adapter=preparer.adapter,
        truncated_tokens=prefill.encoded.truncated_tokens,
        type_ids=prefill.encoded.type_ids,
        encoder_ids=prefill.encoder_ids,
        images=prefill.images,
    )
