"""Batches the inputs of all callers: each round takes some in fair turns, and groups them by length."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from tokenwire_server.api.errors import DeviceLostError, UnavailableError
from tokenwire_server.decoding.job import Job
from tokenwire_server.decoding.prefill_job import PrefillJob
from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.fair_queue import FairQueue
from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.padded.lanes import Lanes
from tokenwire_server.hf.backends.padded.model import PaddedModel
from tokenwire_server.models import gpu

log = logging.getLogger(__name__)

# The tokens of a round, which bound a newcomer's wait, and what one more pass costs, counted in tokens.
_CPU_TOKENS, _GPU_TOKENS = (4096, 32), (32768, 2048)


def batches_of(lengths: Sequence[int], pass_tokens: int) -> list[range]:
    """Cut ascending lengths into the batches that cost least, as padded tokens plus `pass_tokens` each."""
    costs, starts = [0], [0]  # of the best cut of each first few: its cost, and where its last batch starts
    for end, longest in enumerate(lengths, 1):
        cost, start = min((costs[n] + pass_tokens + (end - n) * longest, n) for n in range(end))
        costs.append(cost)
        starts.append(start)
    batches, end = [], len(lengths)
    while end:
        batches.append(range(starts[end], end))
        end = starts[end]
    return batches[::-1]


class PaddedBackend:
    """One thread starts rounds of up to `max_running` inputs. Without `pads`, each has a pass of its own."""

    def __init__(self, model: PaddedModel, max_running: int, pads: bool, in_lanes: bool) -> None:
        self.model = model
        self._max_running, self._pads = max_running, pads
        self._round_tokens, self._pass_tokens = _GPU_TOKENS if gpu.is_gpu(model.model.device) else _CPU_TOKENS
        self._waiting: FairQueue[PrefillJob] = FairQueue(lambda job: job.tenant)
        self._changed = threading.Condition()
        self._closed = False
        self._running: set[PrefillJob] = set()
        self._pass_starts: dict[int, float] = {}  # by thread
        self._lanes = Lanes() if in_lanes else None
        self._thread = threading.Thread(target=self._loop, name="padded", daemon=True)
        self._thread.start()
        self._threads = [self._thread, *(self._lanes.threads if self._lanes else ())]

    def submit(self, job: Job) -> None:
        assert isinstance(job, PrefillJob)
        with self._changed:
            if self._closed:
                raise UnavailableError("the backend has stopped")
            self._waiting.append(job)
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    @property
    def stalled_seconds(self) -> float:
        now = time.monotonic()
        return now - min(self._pass_starts.copy().values(), default=now)

    @property
    def stats(self) -> EngineStats:
        return EngineStats(len(self._running))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _loop(self) -> None:
        try:
            while self._run_round():
                pass
        except DeviceLostError as error:
            log.exception("the backend has died")
            with self._changed:
                self._closed = True
            for job in (*self._running, *self._waiting):
                job.fail(error)
        finally:
            if self._lanes:
                self._lanes.close()

    def _run_round(self) -> bool:
        """False means that the backend is closed."""
        lanes = self._lanes
        if lanes:  # until then, more inputs gather
            lanes.wait_for_one()
        batches = self._batches(self._take_round())
        for batch in batches:
            if lanes and (lanes.busy or len(batches) > 1):
                lanes.start(partial(self._run, batch))
            else:  # a pass that is alone gets all cores
                self._run(batch)
        return not self._closed

    def _take_round(self) -> list[PrefillJob]:
        """Wait for jobs, and start those whose turn it is."""
        taken, held, tokens = list[PrefillJob](), Counter[str](), 0
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting)
            self._waiting.drop(lambda job: job.over)
            while len(taken) < self._max_running and (job := self._waiting.head(held)):
                length = len(job.request.prompt_ids)
                if taken and tokens + length > self._round_tokens:
                    break
                self._waiting.take(job)
                job.start()
                taken.append(job)
                held[job.tenant] += length
                tokens += length
            self._running.update(taken)
        return taken

    def _batches(self, taken: list[PrefillJob]) -> list[list[PrefillJob]]:
        by_adapter: dict[int, list[PrefillJob]] = defaultdict(list)
        for job in sorted(taken, key=lambda job: len(job.request.prompt_ids)):
            by_adapter[job.request.adapter.version if job.request.adapter else 0].append(job)
        if not self._pads:
            return [[job] for job in taken]
        return [
            jobs[batch.start : batch.stop]
            for jobs in by_adapter.values()
            for batch in batches_of([len(job.request.prompt_ids) for job in jobs], self._pass_tokens)
        ]

    def _run(self, jobs: list[PrefillJob]) -> None:
        self._run_batch(jobs)
        with self._changed:
            self._running.difference_update(jobs)
            self._pass_starts.pop(threading.get_ident(), None)

    def _run_batch(self, jobs: list[PrefillJob]) -> None:
        """If the pass fails, its inputs are retried one by one, so that only the cause fails."""
        for job in jobs:
            job.end_if_late()
        if not (jobs := [job for job in jobs if not job.over]):
            return
        self._pass_starts[threading.get_ident()] = time.monotonic()
        requests = [job.request for job in jobs]
        adapter = requests[0].adapter.weights if requests[0].adapter else None
        try:
            outputs = self.model.run(
                [r.prompt_ids for r in requests], [r.type_ids for r in requests], adapter
            )
        except Exception as error:
            gpu.check_usable(placed.devices_of(self.model.model))
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
            log.warning("a batch failed with %s; retrying its inputs one by one", type(error).__name__)
        else:
            self._deliver(jobs, outputs)
            return
        for job in jobs:  # outside the handler, whose traceback would keep the failed pass's memory
            self._run_batch([job])

    def _deliver(self, jobs: list[PrefillJob], outputs: Logits) -> None:
        for job, output in zip(jobs, outputs, strict=True):
            try:
                if self.model.has_own_head:
                    job.finish(output)
                else:
                    length = len(job.request.prompt_ids)
                    job.score_prompt(output[:length], max(length - len(output), 0))
            except Exception as error:
                job.fail(error)
