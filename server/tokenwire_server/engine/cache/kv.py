"""The KV cache manager: allocates each sequence's blocks, with prefix caching."""

from collections.abc import Collection
from weakref import WeakValueDictionary

from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for
from tokenwire_server.engine.cache.blocks import BlockPool
from tokenwire_server.engine.cache.partial import CopyBlock, PartialHits
from tokenwire_server.engine.cache.state import StateCache
from tokenwire_server.engine.cache.window import WindowCache
from tokenwire_server.engine.persistent_batch import PersistentBatch
from tokenwire_server.engine.sequence import Sequence


def _has_crossed(sequence: Sequence, rope_switch: int) -> bool:
    """Whether the sequence has outgrown the rope frequencies that its blocks were computed with."""
    return len(sequence.tokens) > rope_switch and not sequence.rope_offset


def _reusable_tokens(sequence: Sequence) -> int:
    """The most tokens that a prefix hit can give the sequence."""
    if sequence.encoder_length:  # an encoder's block depends on the tokens after it, so none is cached
        return 0
    # The last token is always computed, for its logits; so is every token that has to be scored.
    job = sequence.job
    return job.first_scored_row if job.scoring_prompt else len(sequence.tokens) - 1


def _reusable_blocks(sequence: Sequence) -> int:
    return _reusable_tokens(sequence) // BLOCK_TOKENS


class KVCache:
    """Tracks the runner's cache, which must fit one whole context so that any request can finish."""

    def __init__(
        self,
        block_count: int,
        rope_switch: int | None = None,
        state_count: int = 0,
        windows: WindowCache | None = None,
        copy_block: CopyBlock | None = None,
    ) -> None:
        """A sequence longer than `rope_switch` has other rope frequencies, at every one of its positions.

        Without `windows`, sliding layers keep every block, as the others do. Without `copy_block`, or with
        a recurrent state, a prefix hit ends with a whole block.
        """
        self.pool = BlockPool(block_count)
        self.states = StateCache(state_count) if state_count else None
        self.windows = windows
        self.batch = PersistentBatch(windows is not None)
        self._parts = [part for part in (self.states, windows) if part]
        self._rope_switch = rope_switch
        self._partial_hits = None
        if copy_block and not state_count:
            self._partial_hits = PartialHits(self.pool, (windows or self).pool, copy_block)
        # The last sequence to be admitted with each prompt, by the key of the prompt's last reusable block.
        self._prefilling: WeakValueDictionary[bytes, Sequence] = WeakValueDictionary()

    @property
    def usage(self) -> float:
        """The fraction of blocks that sequences hold, in the fullest pool."""
        return max(1 - owner.pool.free / owner.pool.size for owner in (self, self.windows) if owner)

    def short_of_blocks(self, sequences: Collection[Sequence]) -> list[Sequence]:
        """The running sequences that need a call of `reserve`, which is rare while they decode."""
        windows, switch = self.windows, self._rope_switch
        return [
            sequence
            for sequence in sequences
            if len(sequence.tokens) > len(sequence.blocks) * BLOCK_TOKENS
            or (windows and len(sequence.window_blocks) < len(sequence.blocks))
            or (switch and _has_crossed(sequence, switch))
        ]

    def awaits_prefill(self, sequence: Sequence) -> bool:
        """Whether a running sequence is still computing this waiting one's prompt, for it to reuse."""
        self._switch_rope(sequence)
        blocks = _reusable_blocks(sequence)
        other = self._prefilling.get(sequence.prefix_key(blocks - 1)) if blocks else None
        return bool(other and other.blocks and other.computed < blocks * BLOCK_TOKENS)

    def reserve(self, sequence: Sequence) -> bool:
        """Hold blocks for all of a sequence's tokens, or return false if there are too few.

        A whole prompt is reserved at once, so that a prefill does not start only to be preempted.
        """
        self._switch_rope(sequence)
        if sequence.blocks:
            return self.extend(sequence, 0)
        self._resume(sequence)
        if reserved := self.extend(sequence, 0):
            if self._partial_hits:
                self._partial_hits.resume(sequence, _reusable_tokens(sequence))
            self.batch.add(sequence)
            if blocks := _reusable_blocks(sequence):
                self._prefilling[sequence.prefix_key(blocks - 1)] = sequence
        else:
            self.release(sequence)
        return reserved

    def span_end(self, sequence: Sequence) -> int:
        """The position at which the sequence's next span must stop."""
        return min([len(sequence.tokens), *(part.span_end(sequence) for part in self._parts)])

    def extend(self, sequence: Sequence, extra_tokens: int) -> bool:
        """Hold blocks for the sequence's tokens and `extra_tokens` more. False if too few are free."""
        known, known_in_window = len(sequence.blocks), len(sequence.window_blocks)
        if (missing := blocks_for(len(sequence.tokens) + extra_tokens) - known) > 0:
            if (blocks := self.pool.acquire(missing)) is None:
                return False
            sequence.blocks += blocks
        extended = not self.windows or self.windows.extend(sequence)
        self.batch.extend(sequence, known, known_in_window)
        return extended

    def room_after(self, sequence: Sequence) -> int:
        """How many draft tokens fit after the sequence without a preemption or a change of rope."""
        limit = (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS
        for part in self._parts:
            limit = min(limit, part.reach(sequence))
        if self._rope_switch and not sequence.rope_offset:
            limit = min(limit, self._rope_switch)
        return limit - len(sequence.tokens)

    def commit(self, sequence: Sequence, length: int, rejected: int = 0) -> list[bytes]:
        """Mark a span as computed, cache the blocks that it fills, and return their keys.

        Its last `rejected` tokens do not count. A recurrent state cannot give them up, so a hybrid then keeps
        the state that it had, and its next span starts where this one did.
        """
        count = 0 if rejected and self.states else length - rejected
        start, sequence.computed = sequence.computed, sequence.computed + count
        sequence.recomputed = length - rejected - count
        filled, keys = range(start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS), []
        for index in () if sequence.encoder_length else filled:
            keys.append(sequence.prefix_key(index))
            self.pool.publish(sequence.blocks[index], keys[-1])
            if self._partial_hits:
                self._partial_hits.note(sequence, index)
        if (len(sequence.blocks) - 1) * BLOCK_TOKENS >= len(sequence.tokens):  # rejected draft tokens
            used = blocks_for(len(sequence.tokens))
            self.pool.release(sequence.blocks[used:])
            del sequence.blocks[used:]
        if self.states and count:
            self.states.commit(sequence)
        if self.windows:
            self.windows.commit(sequence, filled)
        return keys

    def release(self, sequence: Sequence) -> None:
        """Free all of a sequence's blocks. Full ones stay in the prefix cache until they are evicted."""
        self.pool.release(sequence.blocks)
        self.batch.remove(sequence)
        sequence.blocks, sequence.computed, sequence.draft_state.computed = [], 0, 0
        sequence.recomputed = 0
        for part in self._parts:
            part.release(sequence)

    def invalidate(self, sequence: Sequence) -> None:
        """Keep a failed sequence's blocks and snapshots, which may hold NaN, from being reused."""
        self.forget([*sequence.prefix_keys, sequence.copied_key])

    def forget(self, keys: Collection[bytes]) -> None:
        for pool in (self.pool, *(part.pool for part in self._parts)):
            for key in keys:
                pool.forget(key)

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Raise unless the pools agree with the blocks that these sequences hold."""
        self.pool.audit(sequence.blocks for sequence in sequences)
        for part in self._parts:
            part.audit(sequences)

    def _switch_rope(self, sequence: Sequence) -> None:
        if self._rope_switch and _has_crossed(sequence, self._rope_switch):
            self.release(sequence)
            sequence.rope_offset, sequence.prefix_keys = self._rope_switch, []

    def _resume(self, sequence: Sequence) -> None:
        """Take the longest prefix hit that every kind of layer has cached."""
        shared = self.pool.match(map(sequence.prefix_key, range(_reusable_blocks(sequence))))
        if self.states:
            self.states.plan_snapshots(sequence, len(shared))
        while shared and not all(part.can_resume(sequence, len(shared)) for part in self._parts):
            shared.pop()
        self.pool.acquire(0, shared)
        sequence.blocks, sequence.computed = shared, len(shared) * BLOCK_TOKENS
        for part in self._parts:
            part.resume(sequence, len(shared))
