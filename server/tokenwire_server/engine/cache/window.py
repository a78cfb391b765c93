"""The KV blocks of sliding layers, which a sequence gives back once they have left its window.

They have a pool and a block table of their own. A block that is given back stays reusable until its room is
needed, as any other does, and a prefix can be resumed wherever the window before it is still there.
"""

from collections.abc import Iterable

from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for
from tokenwire_server.engine.cache.blocks import BlockPool
from tokenwire_server.engine.sequence import Sequence


def window_quota(window: int, step_tokens: int) -> int:
    """The most blocks that a sequence holds: its window and one step, plus one as they are not aligned."""
    return blocks_for(window + step_tokens) + 1


class WindowCache:
    """Needs at least `window_quota` blocks, so that any request can finish."""

    def __init__(self, block_count: int, window: int, step_tokens: int) -> None:
        self.pool = BlockPool(block_count)
        self._window = window
        self._quota = window_quota(window, step_tokens)

    def can_resume(self, sequence: Sequence, covered: int) -> bool:
        """Whether the window that ends with the sequence's first `covered` blocks is cached."""
        return all(sequence.prefix_key(index) in self.pool for index in self._visible(covered))

    def resume(self, sequence: Sequence, covered: int) -> None:
        """Hold the cached window that ends with the sequence's first `covered` blocks."""
        visible = self._visible(covered)
        shared = self.pool.match(map(sequence.prefix_key, visible))
        self.pool.acquire(0, shared)
        sequence.window_start, sequence.window_blocks = visible.start, [0] * visible.start + shared

    def extend(self, sequence: Sequence) -> bool:
        """Match the full-attention layers' blocks, up to the quota. False if too few are free."""
        missing = min(len(sequence.blocks), sequence.window_start + self._quota) - len(sequence.window_blocks)
        if (blocks := self.pool.acquire(missing)) is None:
            return False
        sequence.window_blocks += blocks
        return True

    def span_end(self, sequence: Sequence) -> int:
        return len(sequence.window_blocks) * BLOCK_TOKENS

    def reach(self, sequence: Sequence) -> int:
        """The position that the sequence's next step can reach without a preemption."""
        blocks = min(len(sequence.window_blocks) + self.pool.free, sequence.window_start + self._quota)
        return blocks * BLOCK_TOKENS

    def commit(self, sequence: Sequence, filled: range) -> None:
        """Cache the `filled` blocks, and free those that have left the sequence's window."""
        blocks, start = sequence.window_blocks, self._first_visible(sequence.computed)
        for index in filled:
            self.pool.publish(blocks[index], sequence.prefix_key(index))
        for index in range(sequence.window_start, start):
            self.pool.release([blocks[index]])
            blocks[index] = 0
        sequence.window_start = start
        self.pool.release(blocks[len(sequence.blocks) :])
        del blocks[len(sequence.blocks) :]

    def release(self, sequence: Sequence) -> None:
        self.pool.release(_held(sequence))
        sequence.window_start, sequence.window_blocks = 0, []

    def audit(self, sequences: Iterable[Sequence]) -> None:
        self.pool.audit(map(_held, sequences))

    def _first_visible(self, position: int) -> int:
        return max(0, position - self._window + 1) // BLOCK_TOKENS

    def _visible(self, covered: int) -> range:
        return range(self._first_visible(covered * BLOCK_TOKENS), covered)


def _held(sequence: Sequence) -> list[int]:
    return sequence.window_blocks[sequence.window_start :]
