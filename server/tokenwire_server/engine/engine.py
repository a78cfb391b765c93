"""The batching backend: a thread that takes in jobs, and schedules and executes step after step."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tokenwire_server.api.errors import UnavailableError
from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.batch import Runner
from tokenwire_server.engine.executor import Executor
from tokenwire_server.engine.fair_pool import FairPool
from tokenwire_server.engine.persistent_batch import Work
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.sequence import Sequence

log = logging.getLogger(__name__)

_MASK_NICENESS = 10  # slow grammar masks get the CPU only after the steps of other streams


class OtherRanks(Protocol):
    """The processes that a runner needs beside this one."""

    @property
    def loss(self) -> str:
        """Why they are out of step, which only a new start mends. Empty while all is well."""

    def close(self) -> None: ...


class Engine:
    """Continuous batching over a runner. `start` steps it on a thread; without that, call `step`."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        check_devices: Callable[[], None] = lambda: None,
        overlap: bool = False,
        ranks: OtherRanks | None = None,
    ) -> None:
        """`check_devices` is called after a failed step, and ends the engine if it raises.

        `overlap` is for a runner that only queues its work on a device. Each step is then queued before the
        last one's tokens are known. A reply that ends before its limit costs one more row for that. While
        drafts pay for the device's idle time, each step is waited for.
        """
        self.overlap, self._ranks = overlap, ranks
        self.runner = runner
        self.scheduler = scheduler  # only the thread that steps may use it
        self.executor = Executor(runner, scheduler, check_devices, self._start_mask)
        self._arrivals: list[Job] = []
        self._changed = threading.Condition()
        self._closed = self._paused = False
        self._maskers = FairPool("mask", 1, _MASK_NICENESS)
        self._has_new_mask = False
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise UnavailableError("the backend has stopped")
            if self._paused:  # cancelled jobs no longer count against the queue's bound
                self._arrivals = [waiting for waiting in self._arrivals if not waiting.over]
            self._arrivals.append(job)
            self._changed.notify()

    def set_paused(self, paused: bool) -> None:
        """Stop after the current step, or go on. Sequences keep their blocks."""
        with self._changed:
            self._paused = paused
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not (self._ranks and self._ranks.loss)

    @property
    def is_idle(self) -> bool:
        return not any(self.scheduler.running_set)

    @property
    def stalled_seconds(self) -> float:
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    @property
    def stats(self) -> EngineStats:
        running_set = self.scheduler.running_set
        return EngineStats(len(running_set.running), self.scheduler.cache.usage, running_set.preemptions)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._maskers.close()
        self._thread.join(CLOSE_SECONDS)
        if self._ranks:
            self._ranks.close()

    def step(self) -> list[Work]:
        """Run one step and return its work, which is empty if no sequence can run now."""
        executor, drafter, started = self.executor, self.scheduler.drafter, time.perf_counter()
        if step := self._schedule():
            logits = executor.run(step)
            sampled = logits and executor.sample(step, logits)  # None if the step has failed
            if sampled:
                executor.deliver(
                    step, sampled, self.overlap and not (drafter and drafter.idle_cost.drafts_pay)
                )
            if drafter and self.overlap:
                seconds, had_drafts = time.perf_counter() - started, any(work.draft for work in step)
                drafter.idle_cost.note_times(seconds, executor.waited_seconds, executor.was_ahead, had_drafts)
        return step

    def wait(self) -> None:
        """After an empty step, wait for the step in flight, or else for a new job or a slow grammar mask."""
        if not self.executor.finish():
            if self.is_idle:
                self._step_started = None
            with self._changed:
                self._changed.wait_for(lambda: self._arrivals or self._has_new_mask or self._closed)

    def _loop(self) -> None:
        try:
            while not self._closed:
                if self._paused:
                    self._wait_while_paused()
                elif not self.step():
                    self.wait()
        except Exception as error:
            log.exception("the engine has died")
            with self._changed:
                self._closed = True
            for job in (*self._arrivals, *(sequence.job for sequence in self.scheduler.running_set)):
                job.fail(error)

    def _wait_while_paused(self) -> None:
        self.executor.finish()
        self._step_started = None  # a pause is no stall
        with self._changed:
            self._changed.wait_for(lambda: not self._paused or self._closed)

    def _schedule(self) -> list[Work]:
        self._step_started = time.monotonic()
        if retry := self.executor.next_retry():
            return [retry]
        with self._changed:
            arrivals, self._arrivals, self._has_new_mask = self._arrivals, [], False
        for job in arrivals:
            self.scheduler.running_set.add(job)
        with self.executor.one_message():
            return self.scheduler.schedule()

    def _start_mask(self, sequence: Sequence) -> None:
        self._maskers.submit(sequence.tenant, partial(self._make_mask, sequence))

    def _make_mask(self, sequence: Sequence) -> None:
        """Compute a slow grammar mask on a pool's thread, while steps go on without the sequence."""
        try:
            if sequence.generation and not sequence.job.over:
                sequence.generation.sampler.next_input()
        except Exception as error:
            sequence.job.fail(error)
        with self._changed:
            sequence.is_masking, self._has_new_mask = False, True
            self._changed.notify()
