"""The KV cache manager: gives sequences their blocks, and reuses the prefixes that it has seen."""

from collections.abc import Iterable

from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for
from tokenwire_server.engine.blocks import BlockPool, block_key, root_key
from tokenwire_server.engine.sequence import Sequence


class KVCache:
    """Keeps the books of the runner's cache. It must hold one whole context, so that any request can end."""

    def __init__(self, block_count: int, rope_switch: int | None = None) -> None:
        """A sequence longer than `rope_switch` has other rope frequencies, at every one of its positions."""
        self.pool = BlockPool(block_count)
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
        shared = self.pool.match(_prefix_key(sequence, index) for index in range(reusable))
        if (blocks := self.pool.acquire(blocks_for(len(sequence.tokens)) - len(shared), shared)) is None:
            return False
        sequence.blocks, sequence.computed = blocks, len(shared) * BLOCK_TOKENS
        return True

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
            self.pool.publish(sequence.blocks[index], _prefix_key(sequence, index))
        if unused := sequence.blocks[blocks_for(len(sequence.tokens)) :]:  # only wrong guesses reached them
            self.pool.release(unused)
            del sequence.blocks[-len(unused) :]

    def release(self, sequence: Sequence) -> None:
        """Give back all of its blocks. Full ones stay reusable until their room is needed."""
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def distrust(self, sequence: Sequence) -> None:
        """Keep a failed sequence's blocks, which may hold NaN, from being reused."""
        for block in sequence.blocks:
            self.pool.withdraw(block)

    def audit(self, sequences: Iterable[Sequence]) -> None:
        """Raise unless the books agree with the blocks that these sequences hold."""
        self.pool.audit(sequence.blocks for sequence in sequences)


def _prefix_key(sequence: Sequence, index: int) -> bytes:
    """The prefix cache's key for a sequence's block `index`, which must be full."""
    keys = sequence.prefix_keys
    if not keys:
        keys.append(root_key(sequence.job.request.cache_salt, sequence.adapter_version, sequence.rope_offset))
    while len(keys) < index + 2:
        start = (len(keys) - 1) * BLOCK_TOKENS
        keys.append(block_key(keys[-1], sequence.tokens[start : start + BLOCK_TOKENS]))
    return keys[index + 1]
