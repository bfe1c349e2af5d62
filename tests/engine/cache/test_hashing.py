# SPDX-License-Identifier: Apache-2.0
from hashlib import sha256

from hostler_engine.cache.hashing import HashChain


def hashes(tokens, salt=""):
    chain = HashChain(salt, 2)
    chain.extend(tokens, 1)
    chain.extend(tokens, len(tokens) // 2)
    return chain.hashes


def test_the_chain_is_as_documented_since_files_on_disk_are_named_by_it():
    first = sha256(b"B" + sha256(b"Sacme").digest() + b"\1\0\0\0\0\1\0\0").digest()
    second = sha256(b"B" + first + b"\3\0\0\0\4\0\0\0").digest()
    assert hashes([1, 256, 3, 4, 5], "acme") == [first, second]


def test_a_block_is_named_by_its_whole_prefix_and_its_tenant():
    assert len({hashes([1, 2, 3, 4])[1], hashes([2, 1, 3, 4])[1], hashes([1, 2, 3, 4], "other")[1]}) == 3
