"""The running set: which sequences run and hold KV blocks, which wait, and which are preempted.

A tenant that is alone may fill the set. Its sequences are preempted once another would have far fewer.
"""

import time
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from itertools import chain, count

from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.fair_queue import FairQueue
from tokenwire_server.engine.sequence import Sequence


class RunningSet:
    """The oldest running sequence is never preempted, so that one always finishes."""

    def __init__(self, cache: KVCache, max_running: int) -> None:
        self._cache = cache
        self._max_running = max_running
        self._numbers = count()
        self._held = Counter[str]()  # running sequences, by tenant
        self._admit_below = max_running + 1  # in this step, only tenants that run fewer are admitted
        self.running: list[Sequence] = []  # in order of arrival
        self.waiting: FairQueue[Sequence] = FairQueue(lambda sequence: sequence.tenant)
        self.preemptions = 0

    def __iter__(self) -> Iterator[Sequence]:
        """Every sequence, running or waiting."""
        return chain(self.running, self.waiting)

    def add(self, job: Job) -> None:
        self.waiting.append(Sequence(job, next(self._numbers)))

    def begin_step(self) -> None:
        """Drop the sequences that are over, and give each running one the blocks for its next tokens."""
        now = time.monotonic()
        for sequence in self:
            if sequence.job.deadline <= now:
                sequence.job.end_if_late()
        self.waiting.drop(lambda sequence: sequence.job.over)
        for sequence in [sequence for sequence in self.running if sequence.job.over]:
            self._stop(sequence)
        self._admit_below = self._max_running + 1
        preempted = set[Sequence]()
        for sequence in self._cache.short_of_blocks(self.running):
            while sequence not in preempted and not self._cache.reserve(sequence):
                blocks = self._blocks_by_tenant()
                victim = max(self.running[1:], key=lambda s: (blocks[s.tenant], s.number))
                preempted.add(victim)
                self.preempt(victim)

    def next_in_line(self) -> Sequence | None:
        return self.waiting.head(self._held)

    def admissible(self) -> Iterator[Sequence]:
        """The waiting sequences that may be admitted in this step."""
        full = len(self.running) >= self._max_running
        below = min(self._admit_below, max(self._held.values()) - 1) if full else self._admit_below
        return (sequence for sequence in self.waiting if self._held[sequence.tenant] < below)

    def admit(self, sequence: Sequence) -> tuple[bool, list[Sequence]]:
        """Try to admit a waiting sequence. Returns whether that worked, and the sequences preempted."""
        held, preempted = self._held[sequence.tenant], list[Sequence]()
        if held >= self._admit_below or self._cache.awaits_prefill(sequence):
            return False, preempted
        while (full := len(self.running) >= self._max_running) or not self._cache.reserve(sequence):
            victim = self._victim_for_slot(held) if full else self._victim_for_blocks(sequence)
            if not victim:
                # Prevent starvation: in this step, admit no tenant that already runs as many sequences.
                self._admit_below = held
                return False, preempted
            preempted.append(victim)
            self.preempt(victim)
        self.waiting.take(sequence)
        insort(self.running, sequence, key=lambda running: running.number)
        self._held[sequence.tenant] += 1
        # Whole blocks only, so that usage does not spell out a cached prompt token by token.
        sequence.job.start(cached_tokens=sequence.computed // BLOCK_TOKENS * BLOCK_TOKENS)
        return True, preempted

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    # A victim's tenant keeps at least as much as the newcomer's gets, so the two never preempt in turn.
    def _victim_for_slot(self, held: int) -> Sequence | None:
        richer = (other for other in self.running[1:] if self._held[other.tenant] >= held + 2)
        return max(richer, key=lambda other: (self._held[other.tenant], other.number), default=None)

    def _victim_for_blocks(self, sequence: Sequence) -> Sequence | None:
        blocks = self._blocks_by_tenant()
        wanted = blocks[sequence.tenant] + blocks_for(len(sequence.tokens))
        richer = (other for other in self.running[1:] if blocks[other.tenant] - len(other.blocks) >= wanted)
        return max(richer, key=lambda other: (blocks[other.tenant], other.number), default=None)

    def _blocks_by_tenant(self) -> Counter[str]:
        blocks = Counter[str]()
        for sequence in self.running:
            blocks[sequence.tenant] += len(sequence.blocks)
        return blocks

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._held -= Counter([sequence.tenant])
        self._cache.release(sequence)
