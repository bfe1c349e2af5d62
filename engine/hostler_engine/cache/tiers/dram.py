# SPDX-License-Identifier: Apache-2.0
"""The DRAM tier: a fixed number of buffers, evicted least recently used first."""

import threading
from collections import OrderedDict
from collections.abc import Container, Sequence

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.cache.tiers.entry import PAGE_BYTES, EntryFormat
from hostler_engine.cache.tiers.lmcache_backend import Arena, HostBuffer
from hostler_kernels.runtime.rounding import ceil_div

MIN_ENTRIES = 4


def arena_sizes(size: int, entry_size: int) -> list[int]:
    """Splits `size` into powers of two, to which torch rounds pinned memory: 65Gi would take 128Gi."""
    parts = (1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1)
    return [part for part in parts if part >= entry_size + PAGE_BYTES]


class DRAMTier:
    """It is safe from any thread. `key in tier` takes no lock, so its answer may be out of date."""

    def __init__(self, size: int, entry_format: EntryFormat, world_size: int = 1) -> None:
        """Takes one rank's share of `size` bytes."""
        self.size = size // world_size
        self._arenas = [Arena(part, entry_format) for part in arena_sizes(self.size, entry_format.size)]
        self.max_entries = sum(arena.num_free for arena in self._arenas)
        if self.max_entries < MIN_ENTRIES:
            enough = world_size << (MIN_ENTRIES * entry_format.size + PAGE_BYTES).bit_length()
            raise HostlerError(
                Reason.INVALID_CONFIG,
                f"kvCache.dram.size holds {self.max_entries} blocks of this model and needs at least"
                f" {MIN_ENTRIES}; set it to {ceil_div(enough, 2**20)}Mi or more",
            )
        self.stored = 0
        self.evictions = 0
        self._index: OrderedDict[bytes, Arena] = OrderedDict()  # least recently used first
        self._reserved: dict[bytes, Arena] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def __len__(self) -> int:
        return len(self._index)

    def reserve(self, key: bytes, keep: Container[bytes] = ()) -> HostBuffer | None:
        """Returns a buffer to fill, or None if the key is here or every entry is locked or in `keep`."""
        with self._lock:
            if key in self._index or key in self._reserved:
                return None
            arena = next((arena for arena in self._arenas if arena.num_free), None) or self._evict_lru(keep)
            if arena is None:
                return None
            self._reserved[key] = arena
            return arena.reserve(key)

    def commit(self, buffer: HostBuffer) -> None:
        """Makes a filled buffer an entry, which stays locked."""
        with self._lock:
            arena = self._reserved.pop(buffer.key)
            arena.commit(buffer.key)
            self._index[buffer.key] = arena
            self.stored += 1

    def discard(self, buffer: HostBuffer) -> None:
        with self._lock:
            self._reserved.pop(buffer.key).discard(buffer.key)

    def lock(self, key: bytes) -> HostBuffer | None:
        with self._lock:
            return self._index[key].lock(key) if key in self._index else None

    def unlock(self, buffers: Sequence[HostBuffer]) -> None:
        with self._lock:
            for buffer in buffers:
                self._index[buffer.key].unlock(buffer.key)

    def touch(self, chain: Sequence[bytes]) -> None:
        """Marks a chain as used, its head last, since a tail is useless without it."""
        with self._lock:
            for key in reversed(chain):
                if key in self._index:
                    self._index.move_to_end(key)

    def _evict_lru(self, keep: Container[bytes]) -> Arena | None:
        for key, arena in self._index.items():
            if key not in keep and arena.delete(key):
                del self._index[key]
                self.evictions += 1
                return arena
        return None
