"""Takes a step through the runner and the samplers, and delivers its tokens.

With `overlap`, a step is only queued on the device, and is finished once the next has been queued behind it.
Its tokens reach that next step on the device, so the device never waits for the host.
"""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from tokenwire_server.api.errors import RequestError
from tokenwire_server.decoding.host_sampling import sample
from tokenwire_server.decoding.sampler_io import SamplerInput, SamplerOutput
from tokenwire_server.engine.batch import Runner, StepLogits, placeholder_id
from tokenwire_server.engine.persistent_batch import Work
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.sequence import Sequence

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Queued:
    """A step that the runner has been given."""

    logits: StepLogits
    rows: list[int]  # those that are being sampled
    wait: Callable[[], list[SamplerOutput]]
    # The work that still counts: with the end of its logits, and the row that it samples from, if any.
    parts: list[tuple[Work, int, int | None]]
    published: dict[Sequence, list[bytes]] = field(default_factory=dict)  # before the step had succeeded


class Executor:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        check_devices: Callable[[], None],
        note_progress: Callable[[], None],
        make_mask: Callable[[Sequence], None],
    ) -> None:
        self._runner, self._cache, self._running_set = runner, scheduler.cache, scheduler.running_set
        self._check_devices, self._note_progress, self._make_mask = check_devices, note_progress, make_mask
        # Entered around all of a step's deliveries, so that they can travel together.
        self.one_message: Callable[[], AbstractContextManager[None]] = nullcontext
        self._ahead: _Queued | None = None

    def execute(self, step: list[Work], overlap: bool) -> None:
        """Run a step. If it fails, its requests are retried one by one, so that only the cause fails."""
        logits = self._attempt(step, lambda: self._runner.run(self._cache.batch.batch_of(step)))
        self.finish()  # grammars and penalties must see the last step's tokens before these are drawn
        queued = logits and self._attempt(step, partial(self._sample, step, logits))
        if queued and overlap and not any(map(_needs_the_host, step)):
            self._run_ahead(queued)
        elif queued and (outputs := self._attempt(step, queued.wait)) is not None:
            # Scoring a prompt takes the host long, so the other streams' tokens go out ahead of it.
            scoring = [part for part in queued.parts if part[0].sequence.job.scoring_prompt]
            if scoring:
                others = [part for part in queued.parts if not part[0].sequence.job.scoring_prompt]
                self._deliver(replace(queued, parts=others), outputs, is_committed=False)
                queued.parts = scoring
            self._deliver(queued, outputs, is_committed=False)
        elif len(step) > 1:
            del logits, queued  # the retries may need their memory
            for work in filter(_is_running, step):
                self._note_progress()
                self.execute([work], overlap=False)

    def finish(self) -> bool:
        """Wait for the step that runs ahead, and deliver its tokens. False if there is none.

        A failure here ends the engine. CUDA runs out of memory as work is queued, and an error that shows
        only later has spoiled the device.
        """
        queued, self._ahead = self._ahead, None
        if queued:
            self._deliver(queued, queued.wait(), is_committed=True)
        return queued is not None

    def _attempt(self, step: list[Work], part: Callable[[], _Result]) -> _Result | None:
        """None if this part of the step fails. A request that is alone in the step is then the cause."""
        try:
            return part()
        except Exception as error:
            self._check_devices()
            if len(step) > 1:
                log.warning("a step failed with %s; retrying its requests one by one", type(error).__name__)
            else:
                self.finish()  # its earlier tokens go out before its error
                self._fail(step[0].sequence, error)
            return None

    def _sample(self, step: list[Work], logits: StepLogits) -> _Queued:
        """Queue the sampling. Grammars work out their masks here, while a device still computes."""
        parts: list[tuple[Work, int, int | None]] = []
        rows, edits, end = list[int](), dict[int, SamplerInput](), 0
        for work in step:
            sequence, start, length, logit_count, draft = work
            job, end = sequence.job, end + logit_count
            if not _is_running(work):
                continue
            if not (logit_count and job.samples and start + length >= len(sequence.tokens)):
                parts.append((work, end, None))
                continue
            row = end - 1 - len(draft)
            try:
                if job.sampler.edits_logits:
                    edits[row] = job.sampler.next_input()
            except Exception as error:
                self._fail(sequence, error)
                continue
            rows.append(row)
            if draft and job.sampler.takes_the_best:  # so the draft's rows need not wait for each other
                rows += range(row + 1, end)
            parts.append((work, end, row))
        return _Queued(logits, rows, logits.sample(rows, edits), parts)

    def _run_ahead(self, queued: _Queued) -> None:
        """Count the step as computed, so that the next can be scheduled while it runs."""
        commit = self._cache.commit
        for work, _, row in queued.parts:
            sequence, job = work.sequence, work.sequence.job
            if row is not None and job.tokens_left > 1:  # a last token is never fed back
                sequence.tokens.append(placeholder_id(row))
                sequence.is_masking = job.has_slow_masks
            if keys := commit(sequence, work.length):
                queued.published[sequence] = keys
        self._ahead = queued

    def _deliver(self, queued: _Queued, outputs: list[SamplerOutput], is_committed: bool) -> None:
        drawn, masking = dict(zip(queued.rows, outputs, strict=True)), list[Sequence]()
        with self.one_message():
            for work, end, row in queued.parts:
                sequence, job = work.sequence, work.sequence.job
                if job.over:
                    continue
                try:
                    if job.scoring_prompt:
                        _score(work, queued.logits, end)
                    if work.draft:
                        self._verify(work, queued.logits, end, drawn)
                    else:
                        if row is not None:
                            _take(sequence, drawn[row])
                        if not is_committed:
                            self._cache.commit(sequence, work.length)
                    if not is_committed:
                        sequence.is_masking = job.has_slow_masks
                except Exception as error:
                    self._fail(sequence, error)
                    if not isinstance(error, RequestError):
                        self._withdraw(queued.published.get(sequence, []))
                if sequence.is_masking and not job.over:
                    masking.append(sequence)
        for sequence in masking:  # only now, or a mask's error could overtake the text before it
            self._make_mask(sequence)

    def _verify(self, work: Work, logits: StepLogits, end: int, drawn: dict[int, SamplerOutput]) -> None:
        """Take tokens for as long as the draft has guessed them. Its logits stop at row `end`."""
        sequence, job, start = work.sequence, work.sequence.job, end - work.logit_count
        rows = logits.fetch(start, end)
        if not math.isfinite(sum(rows[:, 0].tolist())):
            # A wrong guess that overflows can spoil the rows before it, so the next step goes without.
            sequence.may_draft = False
            return
        # The sampler chooses as it would without a draft. A right guess only makes the next row valid.
        for index, guess in enumerate([*work.draft, None]):
            output = drawn.get(start + index) or sample(rows[index], job.sampler.next_input())
            if _take(sequence, output) != guess or job.over:
                break
        self._cache.commit(sequence, 1 + index)

    def _withdraw(self, keys: list[bytes]) -> None:
        """Keep blocks that may hold NaN from being reused, and from whoever has already resumed from them."""
        self._cache.forget(keys)
        spoiled = set(keys)
        for sequence in [*self._running_set.running] if keys else ():
            if not (sequence.job.over or spoiled.isdisjoint(sequence.prefix_keys)):
                self._cache.invalidate(sequence)
                self._running_set.preempt(sequence)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):  # a grammar's dead end says nothing against the cache
            self._cache.invalidate(sequence)
        sequence.job.fail(error)


def _is_running(work: Work) -> bool:
    """False if the step before this work's has ended its sequence, or withdrawn its blocks."""
    return not work.sequence.job.over and bool(work.sequence.blocks)


def _needs_the_host(work: Work) -> bool:
    """Whether its step must end before the next is queued, which overwrites the logits."""
    return work.sequence.job.scoring_prompt or bool(work.draft)


def _score(work: Work, logits: StepLogits, end: int) -> None:
    if count := work.logit_count:
        job = work.sequence.job
        chunk = job.score_prompt(logits.fetch(end - count, end), work.start + work.length - count)
        if chunk.prompt_logprobs:
            job.emit(chunk)


def _take(sequence: Sequence, output: SamplerOutput) -> int:
    job = sequence.job
    token = job.advance(output)
    sequence.append(token.token_id)
    job.emit(job.accept(token))
    return token.token_id
