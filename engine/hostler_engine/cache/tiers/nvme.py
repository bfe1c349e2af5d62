# SPDX-License-Identifier: Apache-2.0
"""The NVMe tier: a thread that writes what enters DRAM, and checked reads back into DRAM."""

import logging
import shutil
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import islice

from hostler_engine.cache.tiers.dram import DRAMTier
from hostler_engine.cache.tiers.entry import EntryFormat
from hostler_engine.cache.tiers.folder import Folder
from hostler_engine.cache.tiers.library import Files, Slot

log = logging.getLogger(__name__)

_LOCK_RETRY_SECONDS = 0.5


class NVMeTier:
    """Off until it has its folder's lock, and for good once the disk fails. No request fails for it."""

    def __init__(
        self, folder: Folder, dram: DRAMTier, entries: EntryFormat, batch: int, wake: Callable[[], None]
    ) -> None:
        self.folder = folder
        self.enabled = False
        self.stored = self.dropped = self.failures = 0
        self.unwritten: OrderedDict[bytes, list[bytes]] = OrderedDict()  # each with its chain
        self._used: deque[list[bytes]] = deque(maxlen=256)
        self._dram = dram
        self._entries = entries
        self._batch = min(batch, folder.slots)
        self._wake = wake
        self._files: Files | None = None
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._tried = threading.Event()
        self._writer = threading.Thread(target=self._run, name="nvme-writer", daemon=True)
        self._writer.start()
        self._tried.wait(30)  # so that the first request can hit, unless the scan is very slow

    def __contains__(self, key: bytes) -> bool:
        return self.enabled and key in self.folder

    def offer(self, chain: list[bytes], keys: Sequence[bytes]) -> None:
        """Queues entries that are in DRAM. Those that DRAM evicts before their turn are dropped."""
        with self._changed:
            if not self.enabled:
                return
            self.unwritten.update((key, chain) for key in keys if key not in self.folder)
            if len(self.unwritten) > 2 * self._dram.slots:
                self._forget([key for key in self.unwritten if key not in self._dram], dropped=True)
            self._changed.notify_all()

    def note_use(self, chain: list[bytes]) -> None:
        """Leaves the marking to the writer, so that no copy waits for the disk."""
        with self._changed:
            if self.enabled:
                self._used.append(chain)
                self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Waits at most this long for the queue to empty."""
        with self._changed:
            self._changed.wait_for(lambda: not self.unwritten, seconds)

    def read(self, slots: list[Slot]) -> Callable[[], list[Slot]]:
        """Starts to fill reserved slots. Its result waits, commits and returns the intact ones."""
        assert self._files is not None
        finish = self._files.read(slots)

        def verify() -> list[Slot]:
            intact = []
            try:
                for slot, filled in zip(slots, finish(), strict=True):
                    if filled and self._entries.is_intact(slot.key, slot.data):
                        self._dram.commit(slot)
                        intact.append(slot)
                    else:
                        self._dram.discard(slot)
                        self._reject(slot.key)
            except TimeoutError as error:  # the slots stay reserved, since the read may yet fill them
                self._fail(error)
            return intact

        return verify

    def close(self, seconds: float) -> None:
        self.flush(seconds)
        with self._changed:
            self.enabled = False
            self._closed.set()
            self._changed.notify_all()
        self._writer.join(seconds)
        if self._files is not None and not self._writer.is_alive():
            self._files.close()
            self.folder.release()

    def _run(self) -> None:
        try:
            self._open()
            while self.enabled or self._used:
                work, used = self._next_work()
                for chain in used:
                    self.folder.touch(chain)
                if work:
                    self._write(work)
        except Exception as error:
            self._fail(error)
        self._tried.set()

    def _open(self) -> None:
        folder = self.folder
        while not folder.acquire():
            if not self._tried.is_set():
                log.warning("Another engine holds %s; the NVMe tier is off until it lets go", folder.path)
                self._tried.set()
            if self._closed.wait(_LOCK_RETRY_SECONDS):
                return
        self._files = Files(folder.path, self._entries.namespace, direct=folder.allows_direct_io())
        self.enabled = True
        log.info(
            "NVMe tier: %d blocks in %s, %.0f%% in use",
            folder.slots,
            folder.path,
            100 * folder.used / folder.size,
        )
        self._tried.set()
        self._wake()

    def _next_work(self) -> tuple[list[tuple[bytes, list[bytes]]], list[list[bytes]]]:
        with self._changed:
            self._changed.wait_for(lambda: self.unwritten or self._used or not self.enabled)
            used = [self._used.popleft() for _ in range(len(self._used))]
            return list(islice(self.unwritten.items(), self._batch if self.enabled else 0)), used

    def _write(self, work: list[tuple[bytes, list[bytes]]]) -> None:
        assert self._files is not None
        slots = [slot for key, _ in work if (slot := self._dram.lock(key))]
        keys = [slot.key for slot in slots]
        try:
            for slot in slots:
                self._entries.seal(slot.key, slot.data)
            self.folder.make_room(len(slots))
            if slots and not self._files.write(slots):
                free = shutil.disk_usage(self.folder.path).free
                self.folder.abandon(keys)
                raise OSError(f"a write failed, with {free / 2**20:.0f} MiB free on the volume")
        finally:
            self._dram.unlock(slots)
        self.folder.add(keys)
        for chain in {id(chain): chain for _, chain in work}.values():
            self.folder.touch(chain)
        with self._changed:
            self.stored += len(keys)
            self._forget(keys, dropped=False)
            self._forget([key for key, _ in work], dropped=True)
        self._wake()

    def _forget(self, keys: list[bytes], *, dropped: bool) -> None:
        for key in keys:
            self.dropped += self.unwritten.pop(key, None) is not None and dropped
        self._changed.notify_all()

    def _reject(self, key: bytes) -> None:
        try:
            self.folder.reject(key)
        except OSError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        with self._changed:
            if self.failures or self._closed.is_set():
                return
            self.enabled, self.failures = False, 1
            self._used.clear()
            self._forget(list(self.unwritten), dropped=True)
        log.warning(
            "The NVMe tier is off until the engine restarts, and serving goes on without it: %s."
            " Check that %s is writable and has room for kvCache.nvme.size",
            error,
            self.folder.path,
        )
        self._wake()
