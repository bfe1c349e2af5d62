# SPDX-License-Identifier: Apache-2.0
"""The device's blocks: who holds them, which can be found by hash, and which goes next."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is empty, held by sequences, or idle: held by none but still found by its hash."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. Changes nothing; valid until the next `take`."""
        blocks = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def fits(self, count: int, shared: Sequence[int]) -> bool:
        return count + sum(block in self._idle for block in shared) <= self.available

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the matched blocks and `count` new ones after them, or none if there are too few."""
        if not self.fits(count, shared):
            return None
        blocks = list(shared)
        for block in shared:
            self._idle.pop(block, None)
        blocks += (self._empty.pop() if self._empty else self._evict() for _ in range(count))
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Lets others share a held block, which is full and final. The first block of a hash stays."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        """Lets go of a sequence's blocks. Its tail goes first, being useless without its head."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def check(self, held: Iterable[int]) -> None:
        """Raises unless the books agree with `held`, which names a block once for each holder."""
        if Counter(held) != self._holders:
            raise AssertionError(f"the counts of {len(self._holders)} held blocks differ from their holders")
        distinct = len({*self._empty, *self._idle, *self._holders})
        if not distinct == self.available + len(self._holders) == self.size:
            raise AssertionError(
                f"{len(self._empty)} empty, {len(self._idle)} idle and {len(self._holders)} held blocks,"
                f" {distinct} of them distinct, do not make {self.size}"
            )
        named = self._hash_of.keys()
        if len(named) != len(self._by_hash) or self._idle.keys() - named or not named.isdisjoint(self._empty):
            raise AssertionError(f"{len(self._by_hash)} hashes do not pair with {len(named)} cached blocks")

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        return block
