# SPDX-License-Identifier: Apache-2.0
"""Finds a sequence's longest prefix hit: the last position at which every part of the cache can resume.

A hit of n blocks needs:

- in a full-attention group, blocks 0 to n;
- in a sliding-window group, only the blocks that the next token's window reaches;
- for a recurrent model, a state that was saved at exactly that position.

Each may be on the device or in the tiers. `cache/block_pool.py` has the device's index and its eviction.
"""

from collections.abc import Callable
from typing import NamedTuple

from hostler_api.reports import Capacity
from hostler_engine.cache.block_pool import BlockPool
from hostler_engine.cache.hashing import state_hashes
from hostler_engine.cache.offload import Offload
from hostler_engine.scheduler.sequence import Sequence

_CountLeading = Callable[[list[bytes]], int]  # how many leading blocks the tiers can supply


class PrefixHit(NamedTuple):
    num_blocks: int
    # For each cache group, the leading needed blocks that are on the device. The tiers have the rest.
    device_blocks: list[list[int]]
    device_state_blocks: list[int]  # if a recurrent model has none, the tiers have its state

    @property
    def shared_blocks(self) -> list[int]:
        """All of the hit's blocks that are on the device."""
        return [block for blocks in (self.device_state_blocks, *self.device_blocks) for block in blocks]


class PrefixCache:
    """Looks hits up. It takes no blocks, so a result is valid only until the pool next allocates."""

    def __init__(self, capacity: Capacity, pool: BlockPool, tiers: Offload | None) -> None:
        self._capacity = capacity
        self._pool = pool
        self._tiers = tiers
        self._num_held: _CountLeading = tiers.num_held if tiers is not None else _none
        self._num_restorable: _CountLeading = tiers.num_restorable if tiers is not None else _none

    def match_on_device(self, sequence: Sequence) -> PrefixHit:
        """Returns the longest prefix whose KV blocks are on the device. It ignores recurrent state."""
        end = self._full_attention_end(sequence, _none)
        while (gap := self._first_window_gap(sequence, end, end, use_tiers=False)) is not None:
            end = gap
        return PrefixHit(end, self._device_blocks(sequence, end), [])

    def find_hit(self, sequence: Sequence) -> PrefixHit:
        """Returns the longest hit that the sequence can resume from, with the tiers' help."""
        capacity = self._capacity
        interval = capacity.resume_blocks
        end = capacity.hit_blocks(self._full_attention_end(sequence, self._num_restorable))
        if end > sequence.max_hit_blocks:
            end = int(sequence.max_hit_blocks) // interval * interval
        if capacity.blocks_needed(len(sequence.tokens)) + capacity.state_blocks > self._pool.size:
            end = 0  # the saved state could never lie beside the sequence's blocks
        while end > 0:
            # As in `hit_blocks`, a draft layer needs the block after the hit to have matched too.
            matched_end = end + capacity.draft_layer
            if (gap := self._first_window_gap(sequence, end, matched_end, use_tiers=True)) is not None:
                end = capacity.hit_blocks(gap)
            elif (hit := self._with_state(sequence, end)) is not None:
                return hit
            else:
                end -= interval
        return PrefixHit(0, self._device_blocks(sequence, 0), [])

    def _full_attention_end(self, sequence: Sequence, in_tiers: _CountLeading) -> int:
        """Returns how many leading blocks every full-attention group can supply."""
        block_size = self._capacity.block_size
        sequence.chain.extend(sequence.tokens, len(sequence.tokens) // block_size)
        end = sequence.num_reusable_tokens // block_size
        for group, hashes in zip(self._capacity.cache_groups, sequence.chain.by_group, strict=True):
            if group.window is None:
                end = self._num_available(hashes[:end], in_tiers)
        return end

    def _first_window_gap(
        self, sequence: Sequence, end: int, matched_end: int, *, use_tiers: bool
    ) -> int | None:
        """Returns the index of a block that a window needs for a hit of `end` blocks, and that is missing."""
        for number, group in enumerate(self._capacity.cache_groups):
            if group.window is None:
                continue
            first = group.first_block(end * self._capacity.block_size, self._capacity.block_size)
            # Reading is weighed against computing only where it supplies the whole prefix. Else it saves far
            # more tokens than it reads.
            in_tiers = self._num_restorable if number == 0 and first == 0 else self._num_held
            hashes = sequence.chain.by_group[number][first:matched_end]
            available_end = first + self._num_available(hashes, in_tiers if use_tiers else _none)
            if available_end < matched_end:
                return available_end
        return None

    def _with_state(self, sequence: Sequence, end: int) -> PrefixHit | None:
        """Returns the hit of `end` blocks, unless it needs a recurrent state that nobody holds."""
        hashes = state_hashes(sequence.chain.hashes[end - 1], self._capacity.state_blocks)
        state_blocks = self._pool.match(hashes)
        is_state_on_device = len(state_blocks) == len(hashes)
        is_state_in_tiers = self._num_held(hashes) == len(hashes)
        if not is_state_on_device and not is_state_in_tiers:
            return None
        device_blocks = self._device_blocks(sequence, end)
        block_size = self._capacity.block_size
        is_kv_on_device = all(
            group.first_block(end * block_size, block_size) + len(blocks) == end
            for group, blocks in zip(self._capacity.cache_groups, device_blocks, strict=True)
        )
        if is_state_on_device and is_kv_on_device:
            return PrefixHit(end, device_blocks, state_blocks)
        # A restore always brings the state along, so that one copy's outcome decides on the whole hit.
        return PrefixHit(end, device_blocks, []) if is_state_in_tiers else None

    def _device_blocks(self, sequence: Sequence, end: int) -> list[list[int]]:
        block_size = self._capacity.block_size
        return [
            self._pool.match(hashes[group.first_block(end * block_size, block_size) : end])
            for group, hashes in zip(self._capacity.cache_groups, sequence.chain.by_group, strict=True)
        ]

    def _num_available(self, hashes: list[bytes], in_tiers: _CountLeading) -> int:
        num_on_device = len(self._pool.match(hashes))
        return num_on_device + in_tiers(hashes[num_on_device:])


def _none(_hashes: list[bytes]) -> int:
    return 0
