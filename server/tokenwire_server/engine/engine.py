"""The batching backend: one thread that schedules a step, runs it and records what came of it."""

import logging
import threading
import time
from collections.abc import Callable
from typing import cast

import numpy as np

from tokenwire_server.api.errors import UnavailableError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.job import Job
from tokenwire_server.decoding.sampler import Logits
from tokenwire_server.decoding.sampler_io import SamplerOutput
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.batch import Batch, Runner, SamplingRunner
from tokenwire_server.engine.scheduler import Scheduler, Work

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        runner_samples: bool = False,
        check_devices: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_devices` is called after a failed step, and ends the engine if it raises."""
        self.runner = runner
        self._runner_samples = runner_samples
        self._check_devices = check_devices
        self.scheduler = scheduler  # belongs to the engine's thread
        self._arrivals: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise UnavailableError("the backend has stopped")
            self._arrivals.append(job)
            self._changed.notify()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def stalled_seconds(self) -> float:
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    @property
    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            len(scheduler.running), 1 - scheduler.pool.free / scheduler.pool.size, scheduler.preemptions
        )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            while self._take_arrivals():
                self._step_started = time.monotonic()
                if step := self.scheduler.schedule():
                    self._run_step(step)
                self._step_started = None
        except Exception as error:
            log.exception("the engine has died")
            with self._changed:
                self._closed = True
            sequences = (*self.scheduler.running, *self.scheduler.waiting)
            for job in (*self._arrivals, *(sequence.job for sequence in sequences)):
                job.fail(error)

    def _take_arrivals(self) -> bool:
        """Sleep while there is nothing to do. False means that the engine is closed."""
        scheduler = self.scheduler
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self._arrivals or scheduler.running or scheduler.waiting
            )
            for job in self._arrivals:
                scheduler.add(job)
            self._arrivals.clear()
            return not self._closed

    def _run_step(self, step: list[Work]) -> None:
        try:
            outcomes = self._compute(step)
        except Exception as error:
            self._check_devices()
            if len(step) == 1:
                self._fail(step[0], error)
                return
            log.warning("a step failed with %s; retrying its requests one by one", type(error).__name__)
        else:
            self._record_step(step, outcomes)
            return
        # Outside the handler, whose traceback would keep the failed step's memory.
        for work in step:
            self._step_started = time.monotonic()
            self._run_step([work])

    def _compute(self, step: list[Work]) -> Logits | list[SamplerOutput]:
        batch = Batch.of([work.span for work in step])
        # Scoring a prompt and checking a draft need the logits themselves.
        if not self._runner_samples or any(w.draft or w.sequence.job.scoring_prompt for w in step):
            return self.runner.run(batch)
        inputs = (work.sequence.job.next_input() for work in step if work.span.logit_count)
        return cast(SamplingRunner, self.runner).sample(batch, inputs)

    def _record_step(self, step: list[Work], outcomes: Logits | list[SamplerOutput]) -> None:
        outgoing: list[tuple[Job, Chunk]] = []
        row = 0
        for work in step:
            rows = outcomes[row : row + work.span.logit_count]
            row += work.span.logit_count
            job = work.sequence.job
            chunks: list[Chunk] = []
            try:
                self._record(work, rows, chunks)
            except Exception as error:
                for chunk in chunks:
                    job.emit(chunk)
                self._fail(work, error)
            else:
                outgoing += [(job, chunk) for chunk in chunks]
        # Sent together: the first chunk wakes the event loop, which then competes for the GIL.
        for job, chunk in outgoing:
            job.emit(chunk)

    def _record(self, work: Work, rows: Logits | list[SamplerOutput], chunks: list[Chunk]) -> None:
        sequence, job = work.sequence, work.sequence.job
        if isinstance(rows, list):
            for pick in map(job.advance, rows):
                sequence.append(pick.token_id)
                chunks.append(job.accept(pick))
            self.scheduler.record(work, 0)
            return
        if work.draft and not np.isfinite(rows[:, 0]).all():
            # A wrong guess that overflows can spoil the rows before it, so the next step goes without.
            sequence.may_draft = False
            return
        if job.scoring_prompt and (scores := job.score_prompt(rows, work.span.start)).prompt_logprobs:
            chunks.append(scores)
        confirmed = 0
        if work.span.start + len(work.span.token_ids) >= len(sequence.tokens):
            # The sampler picks as it would without a draft. A right guess only makes the next row valid.
            for row, guess in zip(rows[-1 - len(work.draft) :], [*work.draft, None], strict=True):
                pick = job.sample(row)
                sequence.append(pick.token_id)
                chunks.append(job.accept(pick))
                if job.over or pick.token_id != guess:
                    break
                confirmed += 1
        self.scheduler.record(work, confirmed)

    def _fail(self, work: Work, error: Exception) -> None:
        self.scheduler.distrust(work.sequence)
        work.sequence.job.fail(error)
