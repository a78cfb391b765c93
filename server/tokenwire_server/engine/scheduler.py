"""The scheduler: decides which tokens each step computes.

A sequence has tokens and a count of those computed, and a step has a token budget. Every decoding sequence
gets one token first. Half of the rest goes to the oldest prefill, so that it never starves, and the other
half to the shortest. Chunked prefill is the budget running out, a prefix hit is a count that starts above 0,
and preemption sets the count back to 0. Budget that is left goes to draft tokens, which count as computed
only if the sampler then picks the same ones.
"""

from collections import Counter, abc
from operator import attrgetter

from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.persistent_batch import Work
from tokenwire_server.engine.running_set import RunningSet
from tokenwire_server.engine.sequence import Sequence
from tokenwire_server.engine.speculation.drafter import Drafter

# A scored prompt token needs a whole row of logits, so a step takes few of them whatever its budget.
MAX_SCORED_TOKENS = 128


class _Budget:
    """One step's token budget, and how much of it each sequence has been given."""

    def __init__(self, tokens: int, cache: KVCache, decoding: list[Sequence]) -> None:
        """Each of the `decoding` sequences gets all its tokens. Those of several beams count as one."""
        self.given = {sequence: sequence.tokens_to_compute for sequence in decoding[:tokens]}
        self.left = max(0, tokens - sum([1 + sequence.recomputed for sequence in self.given]))
        self._scorable, self._cache = MAX_SCORED_TOKENS, cache

    def has_any_for(self, sequence: Sequence) -> bool:
        return bool(self.left and (self._scorable or not sequence.job.scoring_prompt))

    def give(self, sequence: Sequence, most: int) -> None:
        job, start = sequence.job, sequence.computed + self.given.get(sequence, 0)
        unscored = max(0, sequence.first_scored_row - start) if job.scoring_prompt else most
        end = self._cache.span_end(sequence)
        count = min(end - start, most, self.left, unscored + self._scorable)
        if count and (run := sequence.unsplittable_around(start + count)):
            # The run may exceed the budget, or decodes would starve it.
            count = run.stop - start if run.stop <= end else max(0, run.start - start)
        if count:
            self.given[sequence] = self.given.get(sequence, 0) + count
            self.left = max(0, self.left - count)
            self._scorable = max(0, self._scorable - max(0, count - unscored))

    def take_back(self, preempted: abc.Iterable[Sequence]) -> None:
        self.left += sum(self.given.pop(sequence, 0) for sequence in preempted)


class Scheduler:
    """Divides each step's token budget among sequences. `RunningSet` decides which of them run at all."""

    def __init__(
        self,
        cache: KVCache,
        max_running: int,
        step_tokens: int,
        drafter: Drafter | None = None,
        draft_step_tokens: int | None = None,
    ) -> None:
        """Drafts fill a step up to `draft_step_tokens`, which by default is its whole budget."""
        self.cache = cache
        self.running_set = RunningSet(cache, max_running)
        self._step_tokens = step_tokens
        self.drafter = drafter
        self._not_for_drafts = 0 if draft_step_tokens is None else max(0, step_tokens - draft_step_tokens)

    def schedule(self) -> list[Work]:
        """The next step's work. Sequences that wait for a grammar mask or for their last token get none."""
        self.running_set.begin_step()
        decoding, prefills = list[Sequence](), list[Sequence]()
        for sequence in self.running_set.running:
            count = len(sequence.tokens) - sequence.computed
            if count > sequence.sampled_rows + sequence.recomputed or sequence.job.scoring_prompt:
                prefills.append(sequence)
            elif count and not sequence.is_masking:
                decoding.append(sequence)
        budget = _Budget(self._step_tokens, self.cache, decoding)
        if prefills or self.running_set.waiting:
            self._schedule_prefills(budget, prefills)
        step = []
        for sequence, count in budget.given.items():
            start = sequence.computed
            logit_count = sequence.sampled_rows if start + count == len(sequence.tokens) else 0
            if sequence.job.scoring_prompt:
                logit_count = min(count, max(0, start + count - sequence.first_scored_row))
            step.append(Work(sequence, start, count, logit_count))
        if self.drafter:
            step = self.drafter.add_drafts(step, max(0, budget.left - self._not_for_drafts), self.cache)
        # Group the rows by adapter, so that each adapter's weights are read once.
        return sorted(step, key=attrgetter("sequence.adapter_version"))

    def audit(self) -> None:
        self.cache.audit([*self.running_set])

    def _schedule_prefills(self, budget: _Budget, prefills: list[Sequence]) -> None:
        """Schedule prefills. Admission comes with a sequence's first tokens, for the latest prefix hit."""
        running_set = self.running_set

        def serve(sequence: Sequence, most: int) -> bool:
            if sequence.is_masking or not budget.has_any_for(sequence):
                return False
            if not sequence.blocks:
                admitted, preempted = running_set.admit(sequence)
                budget.take_back(preempted)
                if not admitted:
                    return False
            budget.give(sequence, most)
            return True

        decoding = Counter([sequence.tenant for sequence in budget.given])
        head = running_set.next_in_line()
        for sequence in sorted([*prefills, *filter(None, [head])], key=lambda sequence: sequence.number):
            if serve(sequence, -(-budget.left // 2)):
                break
        others = {*prefills, *filter(None, [head]), *running_set.admissible()}
        # The tenant with the fewest streams goes first, so that no flood of short prompts holds up another's.
        for sequence in sorted(others, key=lambda s: (decoding[s.tenant], s.tokens_to_compute, s.number)):
            serve(sequence, budget.left)
