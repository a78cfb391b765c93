"""The block pool: reference counts for the KV cache's blocks, and the keys of reusable ones."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def root_key(cache_salt: str, adapter_version: int = 0, rope_offset: int = 0) -> bytes:
    """The hash before a sequence's first block: all that its KV cache depends on, besides its tokens."""
    return hashlib.sha256(f"root:{adapter_version}:{rope_offset}:{cache_salt}".encode()).digest()


def block_key(parent: bytes, token_ids: Sequence[int], image_digests: Iterable[bytes] = ()) -> bytes:
    """The prefix hash of a full block. It is SHA-256, because a collision would leak another's text."""
    parts = [b"block:", parent, array("i", token_ids).tobytes(), *image_digests]
    return hashlib.sha256(b"".join(parts)).digest()


class BlockPool:
    """A block allocator. Each block is held (referenced), idle (unreferenced but cached) or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that touched memory is used again first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing at all if there are too few."""
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(count))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Release the last block first, so that LRU evicts a prefix from its end and the start stays usable.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Add a held, full block to the prefix cache, unless another block already has that key."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def withdraw(self, block: int) -> None:
        """Remove a block from the prefix cache. An idle one becomes blank."""
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)

    def forget(self, key: bytes) -> None:
        """Remove the block with this key from the prefix cache, if there is one."""
        if key in self:
            self.withdraw(self._block_of[key])

    def audit(self, held: Iterable[Sequence[int]]) -> None:
        """Raise unless the reference counts and free lists agree with the blocks that sequences hold."""
        holders = Counter(block for blocks in held for block in blocks)
        rules = {
            "holder counts match": self._holders == [holders[block] for block in range(self.size)],
            "each block has one state": sorted([*holders, *self._blank, *self._idle]) == [*range(self.size)],
            "idle blocks have keys": all(block in self._key_of for block in self._idle),
            "blank blocks have none": not any(block in self._key_of for block in self._blank),
            "keys map both ways": self._block_of == {key: block for block, key in self._key_of.items()},
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise AssertionError(f"block pool rules broken: {', '.join(broken)}")

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, _ = self._idle.popitem(last=False)
        self.withdraw(block)
        return block
