"""Recurrent state for hybrid models: the slots that sequences compute in, and snapshots of prefixes.

A step reads a sequence's state from one slot and writes it to another, so a failed step or a rejected draft
leaves it as it was. A committed slot never changes, and a snapshot is such a slot under its prefix's key.
"""

from collections.abc import Iterable

from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.engine.cache.blocks import BlockPool
from tokenwire_server.engine.sequence import Sequence

SLOTS_PER_SEQUENCE = 2
# A chat's next turn often renders the last few tokens of this prompt differently, as with `<think>`.
_UNSTABLE_TAIL_TOKENS = 8
# No draft crosses a multiple of this. A reply then leaves a snapshot near its end, however long its drafts.
_DRAFT_STRIDE = 4 * BLOCK_TOKENS


class StateCache:
    """Needs SLOTS_PER_SEQUENCE slots for each running sequence. Snapshots fill the rest, by LRU."""

    def __init__(self, slot_count: int) -> None:
        self.pool = BlockPool(slot_count)

    def can_resume(self, sequence: Sequence, covered: int) -> bool:
        """Whether there is a snapshot after the sequence's first `covered` blocks."""
        return sequence.prefix_key(covered - 1) in self.pool

    def resume(self, sequence: Sequence, covered: int) -> None:
        snapshot = self.pool.match([sequence.prefix_key(covered - 1)]) if covered else []
        sequence.state_slots = self._acquire(SLOTS_PER_SEQUENCE - len(snapshot), snapshot)

    def plan_snapshots(self, sequence: Sequence, cached_blocks: int) -> None:
        """Plan two snapshots: where the sequence leaves a cached prefix, and near the end of its prompt."""
        job = sequence.job
        # The other candidates of a Score resume where this one's scored rows begin.
        end = (
            len(job.request.prompt_ids) - _UNSTABLE_TAIL_TOKENS
            if sequence.generation
            else job.first_scored_row
        )
        prompt_blocks = end // BLOCK_TOKENS
        sequence.snapshot_points = {blocks * BLOCK_TOKENS for blocks in (cached_blocks, prompt_blocks)}

    def span_end(self, sequence: Sequence) -> int:
        """Where the sequence's next span must stop. A snapshot can be taken only at the end of a step."""
        ahead = (point for point in sequence.snapshot_points if point > sequence.computed)
        return min(ahead, default=len(sequence.tokens))

    def reach(self, sequence: Sequence) -> int:
        """Where the sequence's draft must stop. That also bounds what a rejection makes it compute again."""
        end = len(sequence.tokens)
        return min(end + -end % _DRAFT_STRIDE, sequence.computed + _DRAFT_STRIDE)

    def commit(self, sequence: Sequence) -> None:
        """Make the slot that the step has written the one that the next step reads."""
        before, after = sequence.state_slots
        if sequence.computed % BLOCK_TOKENS == 0:
            self._snapshot(sequence, after)
        self.pool.release([before])
        sequence.state_slots = [after, *self._acquire(1)]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.state_slots)
        sequence.state_slots = []

    def audit(self, sequences: Iterable[Sequence]) -> None:
        self.pool.audit(sequence.state_slots for sequence in sequences)

    def _snapshot(self, sequence: Sequence, slot: int) -> None:
        key = sequence.prefix_key(sequence.computed // BLOCK_TOKENS - 1)
        if key in self.pool:
            return
        self.pool.publish(slot, key)
        if sequence.computed not in sequence.snapshot_points:
            # Keep only the latest unplanned snapshot. It serves the chat's next turn, or a preemption.
            self.pool.forget(sequence.latest_snapshot)
            sequence.latest_snapshot = key

    def _acquire(self, count: int, shared: list[int] | None = None) -> list[int]:
        if (slots := self.pool.acquire(count, shared or ())) is None:
            raise RuntimeError("more sequences are running than the recurrent state has slots for")
        return slots
