# SPDX-License-Identifier: Apache-2.0
"""The DRAM tier: a fixed number of slots, evicted least recently used first."""

import threading
from collections import OrderedDict
from collections.abc import Container, Sequence

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.cache.tiers.entry import PAGE, EntryFormat
from hostler_engine.cache.tiers.library import Arena, Slot

MIN_SLOTS = 4


def arena_sizes(size: int, entry_size: int) -> list[int]:
    """Powers of two, since torch rounds a pinned allocation up to one: 65Gi in one piece would take 128."""
    parts = (1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1)
    return [part for part in parts if part >= entry_size + PAGE]


class DRAMTier:
    """Safe from any thread. `key in tier` takes no lock, and may be out of date by the time it returns."""

    def __init__(self, size: int, entries: EntryFormat, ranks: int = 1) -> None:
        """It takes one rank's share of `size`."""
        self.size = size // ranks
        self._arenas = [Arena(part, entries) for part in arena_sizes(self.size, entries.size)]
        self.slots = sum(arena.free for arena in self._arenas)
        if self.slots < MIN_SLOTS:
            enough = ranks << (MIN_SLOTS * entries.size + PAGE).bit_length()
            raise HostlerError(
                Reason.INVALID_CONFIG,
                f"kvCache.dram.size holds {self.slots} blocks of this model and needs at least {MIN_SLOTS};"
                f" set it to {-(-enough // 2**20)}Mi or more",
            )
        self.stored = self.evictions = 0
        self._index: OrderedDict[bytes, Arena] = OrderedDict()  # least recently used first
        self._reserved: dict[bytes, Arena] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def __len__(self) -> int:
        return len(self._index)

    def reserve(self, key: bytes, keep: Container[bytes] = ()) -> Slot | None:
        """A slot to fill. None if the key is here already, or if every entry is locked or in `keep`."""
        with self._lock:
            if key in self._index or key in self._reserved:
                return None
            arena = next((arena for arena in self._arenas if arena.free), None) or self._evict(keep)
            if arena is None:
                return None
            self._reserved[key] = arena
            return arena.reserve(key)

    def commit(self, slot: Slot) -> None:
        """Makes a filled slot an entry, which stays locked."""
        with self._lock:
            arena = self._reserved.pop(slot.key)
            arena.commit(slot.key)
            self._index[slot.key] = arena
            self.stored += 1

    def discard(self, slot: Slot) -> None:
        with self._lock:
            self._reserved.pop(slot.key).discard(slot.key)

    def lock(self, key: bytes) -> Slot | None:
        with self._lock:
            return self._index[key].lock(key) if key in self._index else None

    def unlock(self, slots: Sequence[Slot]) -> None:
        with self._lock:
            for slot in slots:
                self._index[slot.key].unlock(slot.key)

    def touch(self, chain: Sequence[bytes]) -> None:
        """Marks a chain as used, its head last, since a tail is useless without it."""
        with self._lock:
            for key in reversed(chain):
                if key in self._index:
                    self._index.move_to_end(key)

    def _evict(self, keep: Container[bytes]) -> Arena | None:
        for key, arena in self._index.items():
            if key not in keep and arena.delete(key):
                del self._index[key]
                self.evictions += 1
                return arena
        return None
