"""Partial hits: a prompt that parts from a cached one inside a block starts from a copy of that block.

A system prompt rarely ends where a block does, and on a CPU its last few tokens are much of a short call.
"""

from collections import OrderedDict
from collections.abc import Callable

from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.engine.cache.blocks import BlockPool
from tokenwire_server.engine.sequence import Sequence

# Copies a block at once. Source and target are each a full-attention block and a sliding-window one.
CopyBlock = Callable[[tuple[int, int], tuple[int, int]], None]
_Start = tuple[bytes, int]  # the key of the prefix before a block, and the block's first token


class PartialHits:
    """Knows the latest block with each start. That is one look-up, however many prompts part there."""

    def __init__(self, pool: BlockPool, window_pool: BlockPool, copy_block: CopyBlock) -> None:
        self._pools, self._copy_block = (pool, window_pool), copy_block
        self._most = pool.size
        self._latest = OrderedDict[_Start, tuple[bytes, list[int]]]()  # its key and its tokens, oldest first

    def note(self, sequence: Sequence, index: int) -> None:
        """Remember the sequence's block `index`, which has just been cached."""
        if sequence.images:  # equal tokens may stand for another picture
            return
        tokens = sequence.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]
        start = sequence.prefix_key(index - 1), tokens[0]
        self._latest[start] = sequence.prefix_key(index), tokens
        self._latest.move_to_end(start)
        if len(self._latest) > self._most:
            self._latest.popitem(last=False)

    def resume(self, sequence: Sequence, end: int) -> None:
        """Count as computed what a cached block has of the sequence's next one, up to position `end`."""
        index = sequence.computed // BLOCK_TOKENS
        wanted = sequence.tokens[sequence.computed : min(end, sequence.computed + BLOCK_TOKENS - 1)]
        if sequence.images or not wanted:
            return
        key, tokens = self._latest.get((sequence.prefix_key(index - 1), wanted[0]), (b"", []))
        full, sliding = (pool.match([key]) for pool in self._pools)
        if full and sliding:
            own = sequence.blocks[index], (sequence.window_blocks or sequence.blocks)[index]
            self._copy_block((full[0], sliding[0]), own)
            sequence.copied_key = key
            differing = (at for at, token_id in enumerate(wanted) if token_id != tokens[at])
            sequence.computed += next(differing, len(wanted))
