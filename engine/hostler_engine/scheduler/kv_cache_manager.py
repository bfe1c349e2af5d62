# SPDX-License-Identifier: Apache-2.0
"""Gives sequences their slots and KV blocks, takes them back, and moves blocks to and from the tiers.

The model's layers are divided into cache groups, whose blocks have equal sizes and come from one pool. A
sequence has a block table for each group. A full-attention group holds a block for every token. A
sliding-window group holds at most `max_blocks`: as steps complete, the blocks that the window has left are
freed, and new ones are added at the table's end.

Steps and copies run behind the scheduler's back, so a slot is freed only after the last step that names it,
and a block only after the last step and the last copy.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from hostler_api.reports import Capacity
from hostler_engine.cache.block_pool import BlockPool
from hostler_engine.cache.hashing import state_hashes
from hostler_engine.cache.offload import Copy, Offload
from hostler_engine.protocol.step import BlockTableUpdate
from hostler_engine.scheduler.block_table import BlockTable
from hostler_engine.scheduler.prefix_cache import PrefixCache, PrefixHit
from hostler_engine.scheduler.sequence import Allocation, Restore, Sequence
from hostler_kernels.runtime.rounding import ceil_div


class _CopyInFlight(NamedTuple):
    sequence: Sequence | None  # a flush's copy has none
    pinned: list[int]  # blocks that the sequence's tables may not hold for as long as the copy runs


class KVCacheManager:
    def __init__(self, capacity: Capacity, tiers: Offload | None) -> None:
        self.pool = BlockPool(capacity.pool_blocks)
        self.prefix_cache = PrefixCache(capacity, self.pool, tiers)
        self.pending_free: set[Sequence] = set()  # no longer running, but still named by a step or a copy
        # These count tokens, at each request's first admission.
        self.prefix_queries = 0
        self.prefix_hits = 0
        self.tier_queries = 0
        self.tier_hits = 0
        self._capacity = capacity
        self._groups = capacity.cache_groups
        self._block_size = capacity.block_size
        self._has_windows = any(group.window is not None for group in self._groups)
        self._tiers = tiers
        self._free_slots = list(range(capacity.max_sequences))  # a heap
        self._copies: dict[Copy, _CopyInFlight] = {}
        self._pinned = Counter[int]()  # references outside any block table: of saved states, and of copies

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def admit(self, sequence: Sequence, on_device: PrefixHit) -> bool:
        """Gives a waiting sequence a slot, its prefix hit, and the blocks that its whole prefill needs.

        Returns False, and changes nothing, if they are not free. `on_device` is from `match_on_device`.
        """
        num_tokens = len(sequence.tokens)
        shared = on_device.shared_blocks
        num_new = self._capacity.blocks_needed(num_tokens) - len(shared)
        if not self._free_slots or not self.pool.can_allocate(num_new, shared):
            return False

        hit = self.prefix_cache.find_hit(sequence)
        tables = [
            BlockTable(group.first_block(hit.num_blocks * self._block_size, self._block_size), list(blocks))
            for group, blocks in zip(self._groups, hit.device_blocks, strict=True)
        ]
        device_ends = [table.end for table in tables]
        lacking = self._blocks_lacking(tables, num_tokens)
        num_state_blocks = self._capacity.state_blocks if hit.num_blocks else 0
        state_lacking = num_state_blocks - len(hit.device_state_blocks)
        new_blocks = self.pool.allocate(sum(lacking) + state_lacking, hit.shared_blocks)
        if new_blocks is None:
            return False

        num_cached_blocks = _num_blocks_on_device(tables, hit.num_blocks)
        _extend_tables(tables, lacking, new_blocks)
        sequence.allocation = Allocation(
            slot=heapq.heappop(self._free_slots),
            block_tables=tables,
            end=self._end_of(tables),
            state_blocks=hit.device_state_blocks + new_blocks[sum(lacking) :],
            num_cached_blocks=num_cached_blocks,
        )
        self._pinned.update(sequence.allocation.state_blocks)
        sequence.is_started = False
        sequence.needs_readmission = False
        sequence.num_scheduled_tokens = num_cached_blocks * self._block_size
        if not sequence.num_preemptions:
            self.prefix_queries += num_tokens
            self.prefix_hits += sequence.num_scheduled_tokens
            if self._tiers is not None:
                self.tier_queries += num_tokens - sequence.num_scheduled_tokens
        if self._tiers is not None and (num_cached_blocks < hit.num_blocks or state_lacking):
            self._start_restore(self._tiers, sequence, hit.num_blocks, device_ends)
        return True

    def may_need_blocks(self, running: Iterable[Sequence]) -> list[Sequence]:
        """Returns the sequences for which `grow` may have something to do. In most steps they are few."""
        margin = 2 * self._capacity.draft_depth
        return [
            each
            for each in running
            if len(each.tokens) + each.num_inflight_tokens + margin > each.allocation.end
        ]

    def grow(self, sequence: Sequence) -> bool:
        """Adds the blocks that the pending tokens need, and if there are enough, some more for drafts."""
        needed = sequence.num_scheduled_tokens + sequence.num_pending_tokens
        wanted = min(needed + 2 * self._capacity.draft_depth, self._capacity.max_model_len)
        return (wanted > needed and self._grow_to(sequence, wanted)) or self._grow_to(sequence, needed)

    def will_free_blocks(self, running: Iterable[Sequence]) -> bool:
        """Whether a step or a copy in flight may free blocks when it ends, so that waiting may help."""
        if self.pending_free or self._pinned:
            return True
        return self._has_windows and any(
            group.first_block(sequence.num_scheduled_tokens, self._block_size) > table.first
            for sequence in running
            for group, table in zip(self._groups, sequence.allocation.block_tables, strict=True)
        )

    def cache_blocks(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Puts the blocks that those tokens fill into the prefix cache, and stores them in the tiers."""
        allocation = sequence.allocation
        allocation.num_computed_tokens = num_computed_tokens
        end = num_computed_tokens // self._block_size
        if end > allocation.num_cached_blocks:
            sequence.chain.extend(sequence.tokens, end)
            for table, hashes in zip(allocation.block_tables, sequence.chain.by_group, strict=True):
                for index in range(max(table.first, allocation.num_cached_blocks), end):
                    self.pool.cache_block(table[index], hashes[index])
            allocation.num_cached_blocks = end
        if self._tiers is not None and end > allocation.num_offloaded_blocks:
            for number, group in enumerate(self._groups):
                copy = self._copy_of_group(sequence, number, allocation.num_offloaded_blocks, end)
                # A window may leave these blocks before the copy has read them.
                pinned = copy.blocks[copy.first :] if group.window is not None else []
                self.pool.reference(pinned)
                self._pinned.update(pinned)
                self._tiers.store(self._track(copy, sequence, pinned))
            allocation.num_offloaded_blocks = end

    def block_table_updates(self, sequence: Sequence, slot: int) -> list[BlockTableUpdate]:
        """Returns what the device needs to hear of the sequence's tables before its next chunk."""
        # The chunk starts no earlier than this, whichever drafts in flight are rejected.
        position = sequence.num_scheduled_tokens - sequence.num_inflight_tokens
        updates = []
        for number, table in enumerate(sequence.allocation.block_tables):
            first_needed = self._groups[number].first_block(position, self._block_size)
            updates += table.take_updates(slot, number, first_needed)
        sequence.allocation.is_mapped = not self._has_windows  # a window moves on with any step
        return updates

    def free_blocks_outside_windows(self, running: Iterable[Sequence]) -> None:
        """Frees the blocks that no later token attends to. Those in the prefix cache stay until evicted."""
        if not self._has_windows:
            return
        for sequence in running:
            allocation = sequence.allocation
            for group, table in zip(self._groups, allocation.block_tables, strict=True):
                end = group.first_block(allocation.num_computed_tokens, self._block_size)
                if sequence.num_inflight_steps:
                    # A kernel may load keys from just outside its window, and a NaN there survives the mask.
                    # So a block stays until the steps in flight have the null block in its place.
                    end = min(end, table.num_nulled)
                self.pool.free(table.drop_before(end)[::-1])  # reversed, so that the oldest is evicted first

    def allocate_state(self) -> list[int]:
        """Returns blocks to save a recurrent state in, or none if the pool is full, since it is optional."""
        blocks = self.pool.allocate(self._capacity.state_blocks) or []
        self._pinned.update(blocks)
        return blocks

    def cache_state(self, sequence: Sequence, position: int, blocks: Iterable[int]) -> None:
        """Caches the state that a completed step saved. It is of use only if the KV blocks are cached too."""
        end = position // self._block_size
        blocks = list(blocks)
        if sequence.broken or sequence.allocation.num_cached_blocks < end:
            self.unpin(blocks)
            return
        self._cache_state_blocks(sequence, end, blocks)
        if self._tiers is None:
            self.unpin(blocks)
            return
        copy = self._copy_of_group(sequence, 0, end, end)
        _append_extra(copy, state_hashes(sequence.chain.hashes[end - 1], len(blocks)), blocks)
        self._tiers.store(self._track(copy, sequence, blocks))

    def store_unowned(self, copy: Copy) -> None:
        """Stores cached blocks that belong to no sequence."""
        assert self._tiers is not None
        self.pool.reference(copy.blocks)  # all of them, so that they keep their order of eviction
        self._pinned.update(copy.blocks)
        self._copies[copy] = _CopyInFlight(None, copy.blocks)
        self._tiers.store(copy)

    def release_loaded_state(self, sequence: Sequence) -> None:
        """Lets go of the saved state that the sequence resumed from, once a step has loaded it."""
        self.unpin(sequence.allocation.state_blocks)
        sequence.allocation.state_blocks = []

    def unpin(self, blocks: Iterable[int]) -> None:
        if blocks := list(blocks):
            self._pinned -= Counter(blocks)
            self.pool.free(blocks)

    def free(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds, now or as soon as nothing in flight names it."""
        if sequence.allocation.restore is not None:
            sequence.allocation.restore.copy.cancelled = True
        self.pending_free.add(sequence)
        self.finish_free(sequence)

    def finish_free(self, sequence: Sequence) -> None:
        """Goes on with a pending `free`. Call it whenever one of the sequence's steps has ended."""
        if sequence.num_inflight_steps or sequence not in self.pending_free:
            return
        allocation = sequence.allocation
        if allocation.slot is not None:
            heapq.heappush(self._free_slots, allocation.slot)
            allocation.slot = None
        if not allocation.num_inflight_copies:
            self.release_loaded_state(sequence)
            # Full-attention groups come first in the list, and are to be evicted last.
            for table in reversed(allocation.block_tables):
                self.pool.free(table.blocks)
            allocation.block_tables = []
            self.pending_free.remove(sequence)

    def finish_copies(self) -> None:
        """Applies the outcome of each copy that has ended since the last call."""
        if self._tiers is None:
            return
        for copy in self._tiers.finished():
            sequence, pinned = self._copies.pop(copy)
            if sequence is None:
                self.unpin(pinned)
                continue
            sequence.allocation.num_inflight_copies -= 1
            restore = sequence.allocation.restore
            if restore is not None and restore.copy is copy:
                self._finish_restore(sequence, restore)
            self.unpin(pinned)
            self.finish_free(sequence)

    def check(self, running: list[Sequence]) -> None:
        """Raises, with the numbers, if a slot or a block has leaked or is given out twice."""
        allocations = [sequence.allocation for sequence in (*running, *self.pending_free)]
        in_tables = [block for each in allocations for table in each.block_tables for block in table.blocks]
        self.pool.check([*in_tables, *self._pinned.elements()])
        slots = [allocation.slot for allocation in allocations if allocation.slot is not None]
        num_slots = self._capacity.max_sequences
        if sorted(slots + self._free_slots) != list(range(num_slots)):
            raise AssertionError(f"held slots {slots} and free {self._free_slots} do not make {num_slots}")

    def _blocks_lacking(self, tables: list[BlockTable], num_tokens: int) -> list[int]:
        """Returns how many blocks each table lacks for that many tokens, within its group's bound."""
        end = ceil_div(num_tokens, self._block_size)
        return [
            max(0, group.blocks_held(end - table.first) - len(table.blocks))
            for group, table in zip(self._groups, tables, strict=True)
        ]

    def _grow_to(self, sequence: Sequence, num_tokens: int) -> bool:
        if num_tokens <= sequence.allocation.end:
            return True
        tables = sequence.allocation.block_tables
        lacking = self._blocks_lacking(tables, num_tokens)
        if not any(lacking):
            return True
        new_blocks = self.pool.allocate(sum(lacking))
        if new_blocks is None:
            return False
        _extend_tables(tables, lacking, new_blocks)
        sequence.allocation.end = self._end_of(tables)
        sequence.allocation.is_mapped = False
        return True

    def _end_of(self, tables: list[BlockTable]) -> int:
        return min(min(table.end for table in tables) * self._block_size, self._capacity.max_model_len)

    def _start_restore(self, tiers: Offload, sequence: Sequence, end: int, device_ends: list[int]) -> None:
        """Starts one copy of all that a hit of `end` blocks lacks: each group's blocks, then the state."""
        allocation = sequence.allocation
        copy = self._copy_of_group(sequence, 0, device_ends[0], end)
        indices = list(range(device_ends[0], end))
        for number in range(1, len(self._groups)):
            other = self._copy_of_group(sequence, number, device_ends[number], end)
            _append_extra(copy, other.hashes[other.first :], other.blocks[other.first :])
            indices += range(device_ends[number], end)
        state_blocks = allocation.state_blocks
        _append_extra(copy, state_hashes(sequence.chain.hashes[end - 1], len(state_blocks)), state_blocks)
        indices += [end - 1] * len(state_blocks)
        allocation.restore = Restore(copy, end, indices)
        tiers.restore(self._track(copy, sequence, pinned=[]))

    def _finish_restore(self, sequence: Sequence, restore: Restore) -> None:
        allocation = sequence.allocation
        allocation.restore = None
        copy = restore.copy
        is_complete = copy.num_restored == len(restore.indices)
        start = allocation.num_cached_blocks
        if is_complete:
            end = restore.num_blocks
        elif self._has_windows:
            end = start  # a shorter hit needs other blocks of the windows
        else:
            end = min(start + copy.num_restored, restore.num_blocks)
        sequence.num_scheduled_tokens = end * self._block_size
        # What was restored came from the tiers, and what precedes it is stored with a later hit.
        allocation.num_offloaded_blocks = end
        self.cache_blocks(sequence, sequence.num_scheduled_tokens)

        if not is_complete and (self._has_windows or allocation.state_blocks):
            sequence.needs_readmission = True
            if not copy.cancelled:
                first_lost = restore.indices[copy.num_restored]
                sequence.max_hit_blocks = first_lost if self._has_windows else restore.num_blocks - 1
            return
        if not sequence.num_preemptions:
            self.tier_hits += (end - start) * self._block_size
        if allocation.state_blocks:
            self._cache_state_blocks(sequence, end, allocation.state_blocks)

    def _cache_state_blocks(self, sequence: Sequence, end: int, blocks: list[int]) -> None:
        hashes = state_hashes(sequence.chain.hashes[end - 1], len(blocks))
        for block, block_hash in zip(blocks, hashes, strict=True):
            self.pool.cache_block(block, block_hash)

    def _copy_of_group(self, sequence: Sequence, group: int, start: int, end: int) -> Copy:
        """Describes a copy of one block table's entries from `start` to `end`, as far as it holds them."""
        table = sequence.allocation.block_tables[group]
        return Copy(
            hashes=sequence.chain.by_group[group][table.first : end],
            blocks=table.blocks[: end - table.first],
            first=max(0, start - table.first),
        )

    def _track(self, copy: Copy, sequence: Sequence, pinned: list[int]) -> Copy:
        self._copies[copy] = _CopyInFlight(sequence, pinned)
        sequence.allocation.num_inflight_copies += 1
        return copy


def _num_blocks_on_device(tables: list[BlockTable], num_hit_blocks: int) -> int:
    """Returns how much of a hit needs no tier. A window that is wholly missing leaves nothing of it."""
    return min(table.end if table.blocks or table.end == num_hit_blocks else 0 for table in tables)


def _extend_tables(tables: list[BlockTable], counts: list[int], blocks: list[int]) -> None:
    remaining = iter(blocks)
    for table, count in zip(tables, counts, strict=True):
        table.blocks += islice(remaining, count)


def _append_extra(copy: Copy, hashes: list[bytes], blocks: list[int]) -> None:
    copy.hashes += hashes
    copy.blocks += blocks
    copy.num_extra_blocks += len(blocks)
