import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_server.engine.cache.blocks import BlockPool, block_key, root_key

KEYS = [bytes([n]) for n in range(6)]


@given(st.data())
def test_the_pool_never_hands_out_a_block_that_is_in_use_or_stale(data):
    pool = BlockPool(8)
    held, contents = [], {}
    for _ in range(40):
        if held and data.draw(st.booleans()):
            pool.release(held.pop(data.draw(st.integers(0, len(held) - 1))))
        else:
            keys = data.draw(st.lists(st.sampled_from(KEYS), max_size=4, unique=True))
            shared = pool.match(keys)
            assert [contents[block] for block in shared] == keys[: len(shared)]
            busy = {block for blocks in held for block in blocks} | set(shared)
            count = len(keys) - len(shared)
            blocks = pool.acquire(count, shared)
            assert (blocks is not None) == (len(busy) + count <= pool.size)
            if blocks is not None:
                assert not busy & set(blocks[len(shared) :])
                held.append(blocks)
                for block, key in zip(blocks, keys, strict=True):
                    contents[block] = key
                    pool.publish(block, key)
        pool.audit(held)
    for blocks in held:
        pool.release(blocks)
    assert pool.free == pool.size


def test_blank_blocks_go_first_and_then_the_end_of_the_oldest_prefix():
    pool = BlockPool(5)
    for keys in (KEYS[:2], KEYS[2:4]):
        blocks = pool.acquire(2)
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.acquire(2)
    assert (len(pool.match(KEYS[:2])), len(pool.match(KEYS[2:4]))) == (1, 2)


def test_the_audit_sees_a_leak():
    pool = BlockPool(2)
    pool.acquire(1)
    with pytest.raises(AssertionError, match="holder counts"):
        pool.audit([])


def test_a_key_depends_on_salt_prefix_and_tokens():
    a, b = root_key("a"), root_key("b")
    assert (
        len({block_key(a, [1]), block_key(b, [1]), block_key(a, [2]), block_key(block_key(a, [0]), [1])}) == 4
    )
