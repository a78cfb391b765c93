"""The scheduler: decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has tokens and a count of those computed, and
a step has a budget of tokens, handed out oldest sequence first. Chunked prefill is a budget running
out, a prefix hit is a count that starts above 0, and preemption is a count set back to 0. Budget that is
left over goes to drafts: guessed tokens that count as computed only if the sampler then agrees.
"""

from collections import abc, deque
from dataclasses import dataclass, replace

from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.batch import Span
from tokenwire_server.engine.drafting import Drafter, least_useful_chance
from tokenwire_server.engine.kv_cache import KVCache
from tokenwire_server.engine.sequence import Sequence

# A scored prompt token needs a whole row of logits, so a step takes few of them whatever its budget.
MAX_SCORED_TOKENS = 128


@dataclass(frozen=True, slots=True)
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    span: Span
    draft: abc.Sequence[int] = ()  # the span ends with these


class Scheduler:
    """First come, first served. When the cache is full the youngest is preempted, so the oldest goes on."""

    def __init__(self, cache: KVCache, max_running: int, step_tokens: int, speculate: bool = False) -> None:
        self.cache = cache
        self._max_running = max_running
        self._step_tokens = step_tokens
        self._speculate = speculate
        # Both are in order of arrival, and every running sequence is older than every waiting one.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0

    def add(self, job: Job) -> None:
        self.waiting.append(Sequence(job))

    def schedule(self) -> list[Work]:
        """The next step's work, which is empty only if no sequence is left."""
        self._retire()
        step: list[Work] = []
        budget = self._step_tokens
        scorable = MAX_SCORED_TOKENS
        while budget and (len(step) < len(self.running) or self._admit()):
            sequence = self.running[len(step)]
            scoring = sequence.job.scoring_prompt
            if (scoring and not scorable) or not self._make_room(sequence):
                break
            start = sequence.computed
            count = min(self.cache.span_end(sequence) - start, budget, scorable if scoring else budget)
            logit_count = count if scoring else int(start + count == len(sequence.tokens))
            step.append(Work(sequence, sequence.span(count, logit_count)))
            budget -= count
            scorable -= count if scoring else 0
        if self._speculate:
            self._add_drafts(step, budget)
        # Side by side, the rows of one adapter read its weights once.
        return sorted(step, key=lambda work: work.sequence.adapter_version)

    def audit(self) -> None:
        self.cache.audit((*self.running, *self.waiting))

    def _add_drafts(self, step: list[Work], budget: int) -> None:
        least_chance = least_useful_chance(self._step_tokens - budget)
        for index, work in enumerate(step):
            sequence, span = work.sequence, work.span
            if (
                span.start + 1 != len(sequence.tokens)
                or sequence.job.scoring_prompt
                or not sequence.may_draft
            ):
                continue
            sequence.drafter = sequence.drafter or Drafter(sequence.tokens)
            most = min(budget, self.cache.room_after(sequence), sequence.job.tokens_left - 1)
            if (draft := sequence.drafter.draft(most, least_chance)) and self.cache.extend(
                sequence, len(draft)
            ):
                drafted = replace(span, token_ids=[*span.token_ids, *draft], logit_count=1 + len(draft))
                step[index] = Work(sequence, drafted, draft)
                budget -= len(draft)

    def _retire(self) -> None:
        for sequence in (*self.running, *self.waiting):
            sequence.job.end_if_late()
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.job.over)
        for sequence in [sequence for sequence in self.running if sequence.job.over]:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def _admit(self) -> bool:
        if (
            not self.waiting
            or len(self.running) >= self._max_running
            or not self.cache.reserve(self.waiting[0])
        ):
            return False
        sequence = self.waiting.popleft()
        sequence.job.start(cached_tokens=sequence.computed)
        self.running.append(sequence)
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Reserve its blocks, preempting the youngest as needed; false if that was `sequence` itself."""
        while not self.cache.reserve(sequence):
            youngest = self.running.pop()
            self.cache.release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True
