"""The phases of a step after scheduling: run the model, sample, and deliver the tokens.

With overlap (vLLM's async scheduling), a step stays in flight until the next one has been queued behind it.
Its tokens reach that next step on the device, so the device never waits for the host.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from tokenwire_server.api.errors import DeviceLostError, InvalidRequestError, RequestError
from tokenwire_server.decoding.beams import BeamSearch
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.sampler_io import SamplerInput, SamplerOutput
from tokenwire_server.engine.batch import Runner, StepLogits, blocks_for, placeholder_id
from tokenwire_server.engine.persistent_batch import Work
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.sequence import Sequence

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


@dataclass(slots=True)
class Sampled:
    """A step whose forward pass and sampling have been queued."""

    logits: StepLogits
    rows: list[int]  # the rows of logits that are being sampled
    wait: Callable[[], list[SamplerOutput]]
    # Each Work that is still running, the end of its logits, and the first row that it samples, if any.
    parts: list[tuple[Work, int, int | None]]
    published: dict[Sequence, list[bytes]] = field(
        default_factory=dict
    )  # block keys, offered while in flight


class Executor:
    """If a phase fails, the step's requests are retried in a step each, so that only the cause fails."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        check_devices: Callable[[], None],
        make_mask: Callable[[Sequence], None],
    ) -> None:
        self._runner, self._cache, self._running_set = runner, scheduler.cache, scheduler.running_set
        self._check_devices, self._make_mask = check_devices, make_mask
        # Entered around all of a step's deliveries, so that they reach the front end in one write.
        self.one_message: Callable[[], AbstractContextManager[None]] = nullcontext
        self._in_flight: Sampled | None = None
        # Whether the current step was queued behind another, and how long it has waited for the device.
        self.was_ahead, self.waited_seconds = False, 0.0
        self._retries: Iterator[Work] = iter(())
        self._retry: Work | None = None  # the current step's work, if that is a retry

    def next_retry(self) -> Work | None:
        self._retry = next(self._retries, None)
        return self._retry

    def run(self, step: list[Work]) -> StepLogits | None:
        """Queue the forward pass, and then finish the step in flight."""
        self.was_ahead, self.waited_seconds = self._in_flight is not None, 0.0
        logits = self._attempt(step, lambda: self._runner.run(self._cache.batch.batch_of(step)))
        self.finish()  # grammars and penalties must see the last step's tokens before these are sampled
        return logits

    def sample(self, step: list[Work], logits: StepLogits) -> Sampled | None:
        return self._attempt(step, partial(self._sample, step, logits))

    def deliver(self, step: list[Work], sampled: Sampled, overlap: bool) -> None:
        """Wait for the step's tokens and send them, or with `overlap` leave the step in flight."""
        if overlap and not self._retry and not any(map(_needs_the_host, step)):
            self._leave_in_flight(sampled)
        elif (outputs := self._attempt(step, partial(self._wait, sampled))) is not None:
            # Scoring a prompt takes the host long, so the other streams' tokens go out ahead of it.
            if scoring := [part for part in sampled.parts if part[0].sequence.job.scoring_prompt]:
                others = [part for part in sampled.parts if not part[0].sequence.job.scoring_prompt]
                self._commit(self._emit(replace(sampled, parts=others), outputs))
                sampled.parts = scoring
            self._commit(self._emit(sampled, outputs))

    def finish(self) -> bool:
        """Wait for the step in flight, and send its tokens. False if there is none.

        A failure here ends the engine: CUDA reports a lack of memory as work is queued, so an error that
        shows only now has corrupted the device.
        """
        sampled, self._in_flight = self._in_flight, None
        if sampled:
            for work in self._emit(sampled, self._wait(sampled)):
                if work.sequence.is_masking and not work.sequence.job.over:
                    self._make_mask(work.sequence)
        return sampled is not None

    def _wait(self, sampled: Sampled) -> list[SamplerOutput]:
        started, outputs = time.perf_counter(), sampled.wait()
        self.waited_seconds += time.perf_counter() - started
        return outputs

    def _attempt(self, step: list[Work], part: Callable[[], _Result]) -> _Result | None:
        """Run one phase, or return None if it fails. A request that is alone in the step then fails too."""
        try:
            return part()
        except DeviceLostError:
            raise
        except Exception as error:
            self._check_devices()
            if len(step) > 1:
                log.warning("a step failed with %s; retrying its requests one by one", type(error).__name__)
                self._retries = filter(_is_running, step)
            else:
                self.finish()  # the request's earlier tokens must go out before its error
                self._fail(step[0].sequence, error)
            return None

    def _sample(self, step: list[Work], logits: StepLogits) -> Sampled:
        """Queue the sampling. Grammars work out their masks here, while a device still computes."""
        parts: list[tuple[Work, int, int | None]] = []
        rows, edits, end = list[int](), dict[int, SamplerInput](), 0
        for work in step:
            sequence, start, length, logit_count, draft = work
            job, end = sequence.generation, end + logit_count
            if not _is_running(work):
                continue
            if sequence.search or not (logit_count and job and start + length >= len(sequence.tokens)):
                parts.append((work, end, None))
                continue
            try:
                inputs = job.sampler.inputs_along(draft)
            except Exception as error:
                self._fail(sequence, error)
                continue
            parts.append((work, end, first := end - 1 - len(draft)))
            for row, edit in enumerate(inputs, first):
                rows.append(row)
                if edit:
                    edits[row] = edit
        return Sampled(logits, rows, logits.sample(rows, edits), parts)

    def _leave_in_flight(self, sampled: Sampled) -> None:
        """Count the step as computed, with placeholder tokens, so that the next can be scheduled."""
        commit = self._cache.commit
        for work, _, row in sampled.parts:
            sequence, job = work.sequence, work.sequence.generation
            if job and row is not None and job.tokens_left > 1:  # a last token is never fed back
                sequence.tokens.append(placeholder_id(row))
                sequence.awaits_token, sequence.is_masking = True, job.has_slow_masks
            if keys := commit(sequence, work.length):
                sampled.published[sequence] = keys
        self._in_flight = sampled

    def _emit(self, sampled: Sampled, outputs: list[SamplerOutput]) -> list[Work]:
        """Hand each job its prompt's logits and its tokens, and return the work that has succeeded."""
        drawn, succeeded = dict(zip(sampled.rows, outputs, strict=True)), list[Work]()
        with self.one_message():
            for work, end, row in sampled.parts:
                sequence, job = work.sequence, work.sequence.generation
                if sequence.job.over:
                    continue
                try:
                    if sequence.job.scoring_prompt:
                        _score(work, sampled.logits, end)
                    if job and work.draft:
                        self._verify(work, job, map(drawn.get, range(end - work.logit_count, end)))
                    elif job and sequence.search and work.logit_count:
                        self._search(work, job, sequence.search, sampled.logits, end)
                    elif job and row is not None:
                        _take(sequence, job, drawn[row])
                    succeeded.append(work)
                except Exception as error:
                    self._fail(sequence, error)
                    if not isinstance(error, RequestError):
                        self._withdraw(sampled.published.get(sequence, []))
        return succeeded

    def _commit(self, step: list[Work]) -> None:
        """Count emitted work as computed. Slow masks start only now, so that no error overtakes its text."""
        for sequence, _, length, _, draft in step:
            if not draft:  # `_verify` has counted the accepted tokens
                self._cache.commit(sequence, length)
            if (job := sequence.generation) and job.has_slow_masks and not job.over:
                sequence.is_masking = True
                self._make_mask(sequence)

    def _verify(self, work: Work, job: GenerationJob, outputs: Iterable[SamplerOutput | None]) -> None:
        """Take the tokens of a draft's rows, up to the first that differs from the draft's next.

        Each row was sampled as it would be without a draft. A right guess only validates the next row.
        """
        sequence, taken = work.sequence, 0
        for output, guess in zip(filter(None, outputs), [*work.draft, None], strict=False):
            if not output.finite:
                # A draft token that overflows can put NaN in earlier rows, so repeat this one without drafts.
                sequence.may_draft = False
                break
            taken += 1
            if _take(sequence, job, output) != guess or job.over:
                break
        self._cache.commit(sequence, work.length, work.logit_count - taken if taken else work.length)

    def _search(
        self, work: Work, job: GenerationJob, search: BeamSearch, logits: StepLogits, end: int
    ) -> None:
        """Take one step of a beam search, and send the best reply once it has ended."""
        work.sequence.tokens += search.step(logits.fetch(end - work.logit_count, end))
        if not search.beams:
            for chunk in job.accept_all(search.best.outputs):
                job.emit(chunk)
        elif blocks_for(len(work.sequence.tokens)) > self._cache.pool.size:
            raise InvalidRequestError(
                "sampling.num_beams",
                "the beams have outgrown the KV cache; ask for fewer, or for fewer tokens",
            )

    def _withdraw(self, keys: list[bytes]) -> None:
        """Uncache blocks that may hold NaN, and preempt each sequence that has had a prefix hit on them."""
        self._cache.forget(keys)
        spoiled = set(keys)
        for sequence in [*self._running_set.running] if keys else ():
            if not (sequence.job.over or spoiled.isdisjoint(sequence.prefix_keys)):
                self._cache.invalidate(sequence)
                self._running_set.preempt(sequence)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):  # such as a grammar's dead end, which leaves the cache sound
            self._cache.invalidate(sequence)
        sequence.job.fail(error)


def _is_running(work: Work) -> bool:
    """False if the previous step has ended the work's sequence, or preempted it."""
    return not work.sequence.job.over and bool(work.sequence.blocks)


def _needs_the_host(work: Work) -> bool:
    """Whether the next step must wait: it would overwrite logits that the host reads, or follow a draft."""
    return work.sequence.job.scoring_prompt or bool(work.draft or work.sequence.search)


def _score(work: Work, logits: StepLogits, end: int) -> None:
    if count := work.logit_count:
        job, position = work.sequence.job, work.start + work.length - count - work.sequence.encoder_length
        chunk = job.score_prompt(logits.fetch(end - count, end), position)
        if chunk.prompt_logprobs:
            job.emit(chunk)


def _take(sequence: Sequence, job: GenerationJob, output: SamplerOutput) -> int:
    token = job.advance(output)
    sequence.append(token.token_id)
    job.emit(job.accept(token))
    return token.token_id
