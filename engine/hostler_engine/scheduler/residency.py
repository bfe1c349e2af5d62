# SPDX-License-Identifier: Apache-2.0
"""Who holds the device's rows and blocks, and when they let go."""

import heapq
from typing import NamedTuple

from hostler_api.reports import Capacity
from hostler_engine.cache.block_pool import BlockPool
from hostler_engine.cache.offload import Copy, Offload
from hostler_engine.scheduler.sequence import Sequence


class Match(NamedTuple):
    """What the device holds of a waiting sequence."""

    hashes: list[bytes]  # of the blocks that a cache may supply
    found: int
    shared: list[int]  # the blocks that it would resume from


class Residency:
    """A row is freed after the last step that names it, and a block after the last step and copy."""

    def __init__(self, capacity: Capacity, tiers: Offload | None) -> None:
        self.pool = BlockPool(capacity.blocks)
        self.leaving: set[Sequence] = set()  # out of the batch, but still named by a step or a copy
        self.prefix_queries = self.prefix_hits = self.tier_queries = self.tier_hits = 0
        self._capacity = capacity
        self._block_size = capacity.block_size
        self._rows = capacity.max_sequences
        self._free_rows = list(range(self._rows))
        self._tiers = tiers
        self._copies: dict[Copy, Sequence] = {}

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def match(self, sequence: Sequence) -> Match:
        sequence.chain.extend(sequence.tokens, len(sequence.tokens) // self._block_size)
        hashes = sequence.chain.hashes[: sequence.reusable // self._block_size]
        found = self.pool.match(hashes)
        return Match(hashes, len(found), found[: self._usable(len(found))])

    def enter(self, sequence: Sequence, match: Match) -> bool:
        """Takes a row, and blocks for all known tokens so that no prefill stops halfway for room."""
        if not self._free_rows:
            return False
        shared, missing = match.shared, match.hashes[len(match.shared) :]
        blocks = self.pool.take(self.blocks_for(len(sequence.tokens)) - len(shared), shared)
        if blocks is None:
            return False
        sequence.row, sequence.blocks = heapq.heappop(self._free_rows), blocks
        sequence.started, sequence.granted, sequence.offered = False, 0, 0
        sequence.published = len(shared)
        sequence.scheduled = len(shared) * self._block_size
        if not sequence.preemptions:
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.scheduled
            if self._tiers is not None:
                self.tier_queries += len(sequence.tokens) - sequence.scheduled
        if self._tiers is not None and (count := self._usable(self._tiers.restorable(missing))):
            sequence.restore = self._copy(sequence, len(shared), len(shared) + count)
            self._tiers.restore(sequence.restore)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Takes the blocks that the backlog needs, if there are enough, and any to spare for drafts."""
        needed, ahead = sequence.scheduled + sequence.backlog, 2 * self._capacity.draft_depth
        wanted = min(needed + ahead, self._capacity.max_model_len)
        return (wanted > needed and self._hold(sequence, wanted)) or self._hold(sequence, needed)

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Shares the blocks that the first `computed` tokens fill, and offers them to the tiers."""
        full = computed // self._block_size
        if full > sequence.published:
            sequence.chain.extend(sequence.tokens, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.chain.hashes[index])
            sequence.published = full
        if self._tiers is not None and full > sequence.offered:
            self._tiers.store(self._copy(sequence, sequence.offered, full))
            sequence.offered = full

    def leave(self, sequence: Sequence) -> None:
        if sequence.restore is not None:
            sequence.restore.cancelled = True
        self.leaving.add(sequence)
        self.settle(sequence)

    def settle(self, sequence: Sequence) -> None:
        """Frees what a leaving sequence holds, as far as nothing in flight names it."""
        if sequence.steps or sequence not in self.leaving:
            return
        if sequence.row is not None:
            heapq.heappush(self._free_rows, sequence.row)
            sequence.row = None
        if not sequence.copies:
            self.pool.release(sequence.blocks)
            sequence.blocks = []
            self.leaving.remove(sequence)

    def finish_copies(self) -> None:
        for copy in self._tiers.finished() if self._tiers is not None else ():
            sequence = self._copies.pop(copy)
            sequence.copies -= 1
            if copy is sequence.restore:
                sequence.restore = None
                restored = copy.restored * self._block_size
                sequence.scheduled += restored
                self.tier_hits += 0 if sequence.preemptions else restored
                # A restored block came from the tiers, and what precedes it is offered with a later hit.
                sequence.offered = copy.first + copy.restored
                self.publish(sequence, sequence.scheduled)
            self.settle(sequence)

    def check(self, running: list[Sequence]) -> None:
        holders = [*running, *self.leaving]
        self.pool.check(block for sequence in holders for block in sequence.blocks)
        held = [sequence.row for sequence in holders if sequence.row is not None]
        if sorted(held + self._free_rows) != list(range(self._rows)):
            raise AssertionError(f"held rows {held} and free rows {self._free_rows} do not make {self._rows}")

    def _hold(self, sequence: Sequence, tokens: int) -> bool:
        lacking = self.blocks_for(tokens) - len(sequence.blocks)
        if lacking <= 0:
            return True
        blocks = self.pool.take(lacking)
        sequence.blocks += blocks or []
        return blocks is not None

    def _usable(self, found: int) -> int:
        """A draft layer's last entry in a block depends on the next block's first token."""
        return max(0, found - self._capacity.draft_layer)

    def _copy(self, sequence: Sequence, first: int, end: int) -> Copy:
        copy = Copy(sequence.chain.hashes[:end], sequence.blocks[:end], first)
        self._copies[copy] = sequence
        sequence.copies += 1
        return copy
