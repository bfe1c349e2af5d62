# SPDX-License-Identifier: Apache-2.0
import pytest

from hostler_engine.cache.block_pool import BlockPool


def test_a_refusal_takes_nothing_and_counts_idle_blocks_that_would_be_shared():
    pool = BlockPool(3)
    blocks = pool.take(2)
    pool.publish(blocks[0], b"a")
    pool.release(blocks)
    assert pool.take(3, pool.match([b"a"])) is None
    pool.check([])
    assert pool.take(2, pool.match([b"a", b"b"]))[0] == blocks[0]


def test_a_shared_block_is_held_until_its_last_holder_lets_go():
    pool = BlockPool(1)
    blocks = pool.take(1)
    pool.publish(blocks[0], b"a")
    pool.take(0, blocks)
    pool.release(blocks)
    assert pool.take(1) is None
    pool.release(blocks)
    assert (pool.take(1), pool.match([b"a"])) == (blocks, [])


def test_the_check_finds_a_leak():
    pool = BlockPool(4)
    blocks = pool.take(2)
    with pytest.raises(AssertionError, match="2 held blocks"):
        pool.check(blocks[:1])
