"""The backend of a classifier or an embedder that has no KV cache: each input takes one forward pass.

Each round takes some of all callers' inputs in fair turns, and groups them into passes by adapter and length.
"""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tokenwire_server.api.errors import DeviceLostError, UnavailableError
from tokenwire_server.decoding.job import Job
from tokenwire_server.decoding.prefill_job import PrefillJob
from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.fair_queue import FairQueue

log = logging.getLogger(__name__)


class PassRunner(Protocol):
    has_own_head: bool

    def passes(self, lengths: Sequence[int]) -> list[range]:
        """Cut inputs of ascending lengths into passes."""

    def run(
        self, token_ids: Sequence[Sequence[int]], type_ids: Sequence[Sequence[int]], adapter: Any
    ) -> Sequence[Logits]:
        """For each input, the scores of the runner's own head, or else rows up to the input's last."""


class PassBackend:
    """One thread runs rounds of up to `max_running` inputs. `round_tokens` bounds a newcomer's wait."""

    def __init__(
        self,
        runner_for: Callable[[Any], PassRunner],
        max_running: int,
        round_tokens: int,
        check_usable: Callable[[], None],
    ) -> None:
        """`runner_for` takes the weights of a request's adapter, or None."""
        self._runner_for, self._check_usable = runner_for, check_usable
        self._max_running, self._round_tokens = max_running, round_tokens
        self._waiting: FairQueue[PrefillJob] = FairQueue(lambda job: job.tenant)
        self._changed = threading.Condition()
        self._closed = False
        self._running: set[PrefillJob] = set()
        self._pass_start: float | None = None
        self._thread = threading.Thread(target=self._loop, name="passes", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        assert isinstance(job, PrefillJob)
        with self._changed:
            if self._closed:
                raise UnavailableError("the backend has stopped")
            self._waiting.append(job)
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def stalled_seconds(self) -> float:
        started = self._pass_start
        return 0.0 if started is None else time.monotonic() - started

    @property
    def stats(self) -> EngineStats:
        return EngineStats(len(self._running))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)

    def _loop(self) -> None:
        try:
            while not self._closed:
                self._run_round()
        except DeviceLostError as error:
            log.exception("the backend has died")
            with self._changed:
                self._closed = True
            for job in (*self._running, *self._waiting):
                job.fail(error)

    def _run_round(self) -> None:
        for jobs in self._passes(self._take_round()):
            self._run(jobs)
            self._running.difference_update(jobs)
            self._pass_start = None

    def _take_round(self) -> list[PrefillJob]:
        """Wait for jobs, and start those whose turn it is."""
        taken, held, tokens = list[PrefillJob](), Counter[str](), 0
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting)
            self._waiting.drop(lambda job: job.over)
            while len(taken) < self._max_running and (job := self._waiting.head(held)):
                length = _length(job)
                if taken and tokens + length > self._round_tokens:
                    break
                self._waiting.take(job)
                job.start()
                taken.append(job)
                held[job.tenant] += length
                tokens += length
            self._running.update(taken)
        return taken

    def _passes(self, taken: list[PrefillJob]) -> list[list[PrefillJob]]:
        by_adapter: dict[int, list[PrefillJob]] = defaultdict(list)
        for job in sorted(taken, key=_length):
            by_adapter[job.request.adapter.version if job.request.adapter else 0].append(job)
        return [
            jobs[cut.start : cut.stop]
            for jobs in by_adapter.values()
            for cut in self._runner_for(_adapter(jobs[0])).passes([*map(_length, jobs)])
        ]

    def _run(self, jobs: list[PrefillJob]) -> None:
        """If the pass fails, its inputs are retried one by one, so that only the cause fails."""
        for job in jobs:
            job.end_if_late()
        if not (jobs := [job for job in jobs if not job.over]):
            return
        self._pass_start = time.monotonic()
        requests, adapter = [job.request for job in jobs], _adapter(jobs[0])
        runner = self._runner_for(adapter)
        try:
            outputs = runner.run([r.prompt_ids for r in requests], [r.type_ids for r in requests], adapter)
        except Exception as error:
            self._check_usable()
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
            log.warning("a batch failed with %s; retrying its inputs one by one", type(error).__name__)
        else:
            _deliver(jobs, outputs, runner.has_own_head)
            return
        for job in jobs:  # outside the handler, whose traceback would keep the failed pass's memory
            self._run([job])


def _length(job: PrefillJob) -> int:
    return len(job.request.prompt_ids)


def _adapter(job: PrefillJob) -> Any:
    return job.request.adapter.weights if job.request.adapter else None


def _deliver(jobs: list[PrefillJob], outputs: Sequence[Logits], are_scores: bool) -> None:
    for job, output in zip(jobs, outputs, strict=True):
        try:
            if are_scores:
                job.finish(output)
            else:
                job.score_prompt(output, _length(job) - len(output))
        except Exception as error:
            job.fail(error)
