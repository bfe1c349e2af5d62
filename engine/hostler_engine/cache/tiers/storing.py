# SPDX-License-Identifier: Apache-2.0
"""Device to DRAM, and on to the NVMe tier's queue."""

import time
from dataclasses import dataclass

from hostler_engine.cache.offload import Copy
from hostler_engine.cache.tiers.copier import Copier
from hostler_engine.cache.tiers.dram import DRAMTier
from hostler_engine.cache.tiers.library import Slot
from hostler_engine.cache.tiers.nvme import NVMeTier


@dataclass
class _Unwritten:
    """The entries of one chain that the disk has yet to take."""

    chain: set[bytes]
    nvme: NVMeTier

    def __contains__(self, key: object) -> bool:
        return key in self.chain and key in self.nvme.unwritten


def store(
    copy: Copy, copier: Copier, dram: DRAMTier, nvme: NVMeTier | None, batch: int, deadline: float
) -> int:
    """Counts the blocks that find no room. A chain longer than DRAM waits for the disk until `deadline`."""
    chain = copy.hashes
    disk = nvme if nvme is not None and nvme.enabled else None
    # Past what the largest tier holds, a chain's tail would only evict its own head.
    end = min(len(chain), max(dram.slots, disk.folder.slots if disk else 0))
    keep = _Unwritten(set(chain), disk) if disk else set(chain)
    dram.touch(chain)
    position, waited = copy.first, False
    while position < end:
        first = position
        slots: list[Slot] = []
        blocks: list[int] = []
        while position < end and len(slots) < batch:
            if chain[position] not in dram:
                if (slot := dram.reserve(chain[position], keep)) is None:
                    break
                slots.append(slot)
                blocks.append(copy.blocks[position])
            position += 1
        wait = copier.to_host(blocks, slots)
        wait()
        for slot in slots:
            dram.commit(slot)
        if disk:
            disk.offer(chain, chain[first:position])
        dram.unlock(slots)
        if position > first:
            waited = False
        elif disk and not waited:
            disk.flush(deadline - time.monotonic())
            waited = True
        else:
            break
    dram.touch(chain)
    if disk:
        disk.note_use(chain)
    return len(chain) - max(position, copy.first)
