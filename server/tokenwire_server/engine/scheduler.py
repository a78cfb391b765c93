"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has tokens and a count of those computed, and
a step has a budget of tokens, handed out oldest sequence first. Chunked prefill is a budget running
out, a prefix hit is a count that starts above 0, and preemption is a count set back to 0. Budget that is
left over goes to drafts: guessed tokens that count as computed only if the sampler then picks them.
"""

from collections import abc, deque
from dataclasses import dataclass, replace

from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.batch import BLOCK_TOKENS, Span, blocks_for
from tokenwire_server.engine.blocks import BlockPool, block_key, root_key
from tokenwire_server.engine.drafting import Drafter, least_useful_chance

# A scored prompt token needs a whole row of logits, so a step takes few of them whatever its budget.
MAX_SCORED_TOKENS = 128


class Sequence:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = list(job.request.prompt_ids)
        self.computed = 0
        self.blocks: list[int] = []
        self.drafter: Drafter | None = None
        self.may_draft = True
        adapter = job.request.adapter
        self.adapter_version = adapter.version if adapter else 0
        self.adapter_weights = adapter.weights if adapter else None
        self._keys = [root_key(job.request.cache_salt, self.adapter_version)]

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.drafter:
            self.drafter.append(token_id)

    def key(self, index: int) -> bytes:
        """The prefix cache's key for this sequence's block `index`, which must be full."""
        while len(self._keys) < index + 2:
            start = (len(self._keys) - 1) * BLOCK_TOKENS
            self._keys.append(block_key(self._keys[-1], self.tokens[start : start + BLOCK_TOKENS]))
        return self._keys[index + 1]


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    span: Span
    draft: abc.Sequence[int] = ()  # the span ends with these


class Scheduler:
    """The pool must hold one whole context. The oldest sequence can then always go on."""

    def __init__(self, pool: BlockPool, max_running: int, step_tokens: int, speculate: bool = False) -> None:
        self.pool = pool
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
            if (scoring and not scorable) or not self._grow(sequence):
                break
            start = sequence.computed
            count = min(len(sequence.tokens) - start, budget, scorable if scoring else budget)
            logit_count = count if scoring else int(start + count == len(sequence.tokens))
            tokens = sequence.tokens[start : start + count]
            span = Span(tokens, start, sequence.blocks, logit_count, sequence.adapter_weights)
            step.append(Work(sequence, span))
            budget -= count
            scorable -= count if scoring else 0
        if self._speculate:
            self._add_drafts(step, budget)
        # Side by side, the rows of one adapter read its weights once.
        return sorted(step, key=lambda work: work.sequence.adapter_version)

    def record(self, work: Work, confirmed: int) -> None:
        """Count a span as computed, with `confirmed` of its draft, and offer the blocks that it filled."""
        sequence = work.sequence
        sequence.computed += len(work.span.token_ids) - len(work.draft) + confirmed
        for index in range(work.span.start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.key(index))
        if work.draft:  # blocks that only wrong guesses reached
            needed = blocks_for(len(sequence.tokens))
            self.pool.release(sequence.blocks[needed:])
            del sequence.blocks[needed:]

    def distrust(self, sequence: Sequence) -> None:
        """Keep a failed sequence's blocks, which may hold NaN, from being reused."""
        for block in sequence.blocks:
            self.pool.withdraw(block)

    def audit(self) -> None:
        self.pool.audit(sequence.blocks for sequence in (*self.running, *self.waiting))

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
            # A guess never preempts anyone.
            room = (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS - len(sequence.tokens)
            if draft := sequence.drafter.draft(min(budget, room, sequence.job.tokens_left - 1), least_chance):
                missing = blocks_for(len(sequence.tokens) + len(draft)) - len(sequence.blocks)
                sequence.blocks += self.pool.acquire(max(missing, 0)) or []
                drafted = replace(span, token_ids=[*span.token_ids, *draft], logit_count=1 + len(draft))
                step[index] = Work(sequence, drafted, draft)
                budget -= len(draft)

    def _retire(self) -> None:
        for sequence in (*self.running, *self.waiting):
            sequence.job.end_if_late()
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.job.over)
        for sequence in [sequence for sequence in self.running if sequence.job.over]:
            self.running.remove(sequence)
            self.pool.release(sequence.blocks)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        sequence = self.waiting[0]
        # The last token is always computed, for its logits; so is every token that has to be scored.
        reusable = 0 if sequence.job.scoring_prompt else (len(sequence.tokens) - 1) // BLOCK_TOKENS
        shared = self.pool.match(map(sequence.key, range(reusable)))
        # Blocks for the whole prompt are taken now, so that a prefill does not start only to be preempted.
        blocks = self.pool.acquire(blocks_for(len(sequence.tokens)) - len(shared), shared)
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = len(shared) * BLOCK_TOKENS
        sequence.job.start(cached_tokens=sequence.computed)
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Find a block for the newest token by preempting the youngest; false if that was `sequence`."""
        while len(sequence.blocks) < blocks_for(len(sequence.tokens)):
            if blocks := self.pool.acquire(1):
                sequence.blocks += blocks
                continue
            youngest = self.running.pop()
            self.pool.release(youngest.blocks)
            youngest.blocks, youngest.computed = [], 0
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True
