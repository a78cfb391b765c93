"""The KV cache manager: gives sequences their blocks, and reuses the prefixes that it has seen."""

from collections.abc import Collection

from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for
from tokenwire_server.engine.blocks import BlockPool
from tokenwire_server.engine.sequence import Sequence
from tokenwire_server.engine.state_cache import StateCache


class KVCache:
    """Keeps the books of the runner's cache. It must hold one whole context, so that any request can end."""

    def __init__(self, block_count: int, rope_switch: int | None = None, state_count: int = 0) -> None:
        """A sequence longer than `rope_switch` has other rope frequencies, at every one of its positions."""
        self.pool = BlockPool(block_count)
        self.states = StateCache(state_count) if state_count else None
        self._rope_switch = rope_switch

    @property
    def usage(self) -> float:
        """The fraction that sequences hold."""
        return 1 - self.pool.free / self.pool.size

    def reserve(self, sequence: Sequence) -> bool:
        """Hold blocks for all of a sequence's tokens, or return false if there are too few.

        A whole prompt is reserved at once, so that a prefill does not start only to be preempted.
        """
        if self._rope_switch and len(sequence.tokens) > self._rope_switch and not sequence.rope_offset:
            self.release(sequence)
            sequence.rope_offset, sequence.prefix_keys = self._rope_switch, []
        if sequence.blocks:
            return self.extend(sequence, 0)
        # The last token is always computed, for its logits; so is every token that has to be scored.
        reusable = 0 if sequence.job.scoring_prompt else (len(sequence.tokens) - 1) // BLOCK_TOKENS
        shared = self.pool.match(sequence.prefix_key(index) for index in range(reusable))
        if self.states:
            # Keys and values are of use only as far as a snapshot of the state goes with them.
            del shared[self.states.resume(sequence, len(shared)) :]
        if (blocks := self.pool.acquire(blocks_for(len(sequence.tokens)) - len(shared), shared)) is None:
            self.release(sequence)
            return False
        sequence.blocks, sequence.computed = blocks, len(shared) * BLOCK_TOKENS
        return True

    def span_end(self, sequence: Sequence) -> int:
        """The position at which its next span must stop."""
        return self.states.span_end(sequence) if self.states else len(sequence.tokens)

    def extend(self, sequence: Sequence, extra_tokens: int) -> bool:
        """Hold blocks for its tokens and this many more, or return false if there are too few."""
        missing = blocks_for(len(sequence.tokens) + extra_tokens) - len(sequence.blocks)
        if missing > 0:
            if (blocks := self.pool.acquire(missing)) is None:
                return False
            sequence.blocks += blocks
        return True

    def room_after(self, sequence: Sequence) -> int:
        """How many more tokens it can compute without a preemption or a change of rope."""
        limit = (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS
        if self._rope_switch and not sequence.rope_offset:
            limit = min(limit, self._rope_switch)
        return limit - len(sequence.tokens)

    def commit(self, sequence: Sequence, count: int) -> None:
        """Count more of its tokens as computed, and offer the blocks that they filled for reuse."""
        start, sequence.computed = sequence.computed, sequence.computed + count
        for index in range(start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.prefix_key(index))
        if self.states:
            self.states.commit(sequence)
        if unused := sequence.blocks[blocks_for(len(sequence.tokens)) :]:  # only wrong guesses reached them
            self.pool.release(unused)
            del sequence.blocks[-len(unused) :]

    def release(self, sequence: Sequence) -> None:
        """Give back all of its blocks. Full ones stay reusable until their room is needed."""
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        if self.states:
            self.states.release(sequence)

    def distrust(self, sequence: Sequence) -> None:
        """Keep a failed sequence's blocks, which may hold NaN, from being reused."""
        for block in sequence.blocks:
            self.pool.withdraw(block)
        if self.states:
            self.states.distrust(sequence)

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Raise unless the books agree with the blocks that these sequences hold."""
        self.pool.audit(sequence.blocks for sequence in sequences)
        if self.states:
            self.states.audit(sequences)
