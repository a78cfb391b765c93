"""The batching backend: a loop that schedules a step, runs it and sends on what came of it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import numpy as np

from tokenwire_server.api.errors import RequestError, UnavailableError
from tokenwire_server.decoding.job import Job
from tokenwire_server.decoding.sampler_io import SamplerInput, SamplerOutput
from tokenwire_server.engine.backend import CLOSE_SECONDS, EngineStats
from tokenwire_server.engine.batch import Batch, Runner, StepLogits
from tokenwire_server.engine.fair_pool import FairPool
from tokenwire_server.engine.results import Result, send
from tokenwire_server.engine.scheduler import Scheduler, Work
from tokenwire_server.engine.sequence import Sequence

log = logging.getLogger(__name__)

_MASK_NICENESS = 10  # the steps of all other streams get the CPU first


class Engine:
    """Continuous batching over a runner. `start` steps it on a thread; without that, call `step`."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        check_devices: Callable[[], None] = lambda: None,
        overlap: bool = False,
    ) -> None:
        """`check_devices` is called after a failed step, and ends the engine if it raises.

        `overlap` is for a runner that only queues its work on a device. A step's text is then made and sent
        while the device runs the next. A reply that ends in a stop string costs one more row for that.
        """
        self.overlap = overlap
        # Entered around all of a step's deliveries, so that they can travel together.
        self.one_message: Callable[[], AbstractContextManager[None]] = nullcontext
        self._unsent: list[Result] = []
        self.runner = runner
        self.scheduler = scheduler  # belongs to the thread that steps
        self._check_devices = check_devices
        self._arrivals: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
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
        places = self.scheduler.places
        return EngineStats(len(places.running), self.scheduler.cache.usage, places.preemptions)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._maskers.close()
        self._thread.join(CLOSE_SECONDS)

    def step(self) -> list[Work]:
        """Admit the submitted jobs, and run one step. Returns its work, which is empty if no job is left."""
        while True:
            self._step_started = time.monotonic()
            with self._changed:
                for job in self._arrivals:
                    self.scheduler.add(job)
                self._arrivals.clear()
                self._has_new_mask = False
            if step := self.scheduler.schedule():
                break
            if self._unsent:  # there is no step to overlap with, and sending may end the remaining jobs
                self._send()
                continue
            if not (self.scheduler.places.running or self.scheduler.places.waiting) or self._closed:
                break
            with self._changed:
                self._changed.wait_for(lambda: self._has_new_mask or self._arrivals or self._closed)
        if step:
            self._execute(step)
        self._step_started = None
        return step

    def _loop(self) -> None:
        try:
            while self._wait_for_work():
                self.step()
        except Exception as error:
            log.exception("the engine has died")
            with self._changed:
                self._closed = True
            places, unsent = self.scheduler.places, (result.sequence for result in self._unsent)
            sequences = (*places.running, *places.waiting, *unsent)
            for job in (*self._arrivals, *(sequence.job for sequence in sequences)):
                job.fail(error)

    def _wait_for_work(self) -> bool:
        """Sleep while there is nothing to do. False means that the engine is closed."""
        places = self.scheduler.places
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._arrivals or places.running or places.waiting)
            return not self._closed

    def _execute(self, step: list[Work]) -> None:
        """Run a step. If it fails, its requests are retried one by one, so that only the cause fails."""
        try:
            logits, outputs = self._forward_and_sample(step)
        except Exception as error:
            self._check_devices()
            if len(step) == 1:
                self._fail(step[0].sequence, error)
                return
            log.warning("a step failed with %s; retrying its requests one by one", type(error).__name__)
        else:
            self._deliver(step, logits, outputs)
            return
        # Outside the handler, whose traceback would keep the failed step's memory.
        for work in step:
            self._step_started = time.monotonic()
            self._execute([work])

    def _forward_and_sample(self, step: list[Work]) -> tuple[StepLogits, dict[int, SamplerOutput]]:
        """The logits, and by row the next token of each sequence that is ready for one. No job advances."""
        try:
            logits = self.runner.run(Batch.of([work.span for work in step]))
        finally:
            self._send()
        # Grammars work out their masks here, while a device still computes.
        inputs: dict[int, SamplerInput] = {}
        for work, end in zip(step, accumulate(work.span.logit_count for work in step), strict=True):
            is_at_end = work.span.start + len(work.span.token_ids) >= len(work.sequence.tokens)
            if is_at_end and work.sequence.job.samples and not work.sequence.job.over:
                try:
                    inputs[end - 1 - len(work.draft)] = work.sequence.job.next_input()
                except Exception as error:
                    self._fail(work.sequence, error)
        return logits, dict(zip(inputs, logits.sample([*inputs], [*inputs.values()]), strict=True))

    def _deliver(self, step: list[Work], logits: StepLogits, outputs: dict[int, SamplerOutput]) -> None:
        for work, end in zip(step, accumulate(work.span.logit_count for work in step), strict=True):
            sequence = work.sequence
            if sequence.job.over:
                continue
            self._unsent.append(result := Result(sequence))
            try:
                self._advance(work, logits, end, outputs, result)
            except Exception as error:
                result.error = error
            sequence.is_masking = sequence.job.has_slow_masks
        # A failed job must end before it is scheduled again.
        if not self.overlap or any(result.error for result in self._unsent):
            self._send()

    def _send(self) -> None:
        """Deliver the results that are still held, and start on the slow masks that follow them."""
        results, self._unsent = self._unsent, []
        with self.one_message():
            send(results, self._fail)
        for sequence in (result.sequence for result in results):
            if sequence.is_masking and not sequence.job.over:
                self._maskers.submit(sequence.party, partial(self._make_mask, sequence))

    def _make_mask(self, sequence: Sequence) -> None:
        """On another thread, while steps go on without the sequence."""
        try:
            if not sequence.job.over:
                sequence.job.next_input()
        except Exception as error:
            sequence.job.fail(error)
        with self._changed:
            sequence.is_masking, self._has_new_mask = False, True
            self._changed.notify()

    def _advance(
        self, work: Work, logits: StepLogits, end: int, outputs: dict[int, SamplerOutput], result: Result
    ) -> None:
        """Add a sequence's new tokens to it, and their chunks to `result`. Its logits stop at row `end`."""
        sequence, job, span = work.sequence, work.sequence.job, work.span
        start = end - span.logit_count
        if work.draft and not np.isfinite(logits.fetch(start, end)[:, 0]).all():
            # A wrong guess that overflows can spoil the rows before it, so the next step goes without.
            sequence.may_draft = False
            return
        if job.scoring_prompt and span.logit_count:
            position = span.start + len(span.token_ids) - span.logit_count
            if (scores := job.score_prompt(logits.fetch(start, end), position)).prompt_logprobs:
                result.chunks.append(scores)
        unconfirmed = [*work.draft]
        output = outputs.get(end - 1 - len(work.draft)) if span.logit_count else None
        while output:
            token = job.advance(output)
            sequence.append(token.token_id)
            # A last token is taken at once, so that the reply is not scheduled past its end or the context's.
            if self.overlap and not unconfirmed and not job.ends_with(token):
                result.token = token
                break
            result.chunks.append(job.accept(token))
            # The sampler chooses as it would without a draft. A right guess only makes the next row valid.
            if job.over or not unconfirmed or token.token_id != unconfirmed[0]:
                break
            [output] = logits.sample([end - len(unconfirmed)], [job.next_input()])
            del unconfirmed[0]
        self.scheduler.cache.commit(sequence, len(span.token_ids) - len(unconfirmed))

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):  # a grammar's dead end says nothing against the cache
            self.scheduler.cache.distrust(sequence)
        sequence.job.fail(error)
