# SPDX-License-Identifier: Apache-2.0
"""What lets one build of the engine trust the NVMe entries of another.

Two files lie beside a namespace's entries. The stamp names the build that vouches for them. The witness holds
the blocks of a fixed prompt, as the build that began the namespace computed them. It is never evicted, so any
later build can compare it with a cold run: see `core/cache_check.py`.
"""

import contextlib
import logging
from collections.abc import Sequence
from functools import cached_property

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from hostler_engine.cache.offload import Copy
from hostler_engine.cache.tiers.folder import Folder
from hostler_engine.cache.tiers.lmcache_backend import HostBuffer
from hostler_engine.cache.tiers.transfers import Copier

log = logging.getLogger(__name__)

_MAX_SHARE_OF_TIER = 1 / 4


class Witness:
    """One rank's part. Until `settle`, the copies that the scheduler orders go here and not to the tiers."""

    def __init__(self, folder: Folder, build: str, block_bytes: int) -> None:
        self.is_offered = True
        """Whether a prompt may hit the old blocks. It is turned off for the cold run."""
        self._folder = folder
        self._build = build.encode()
        self._block_bytes = block_bytes
        self._stamp = folder.side_file("stamp")
        self._file = folder.side_file("witness")
        self._new_blocks: dict[str, torch.Tensor] = {}

    @property
    def is_vouched_for(self) -> bool:
        """Whether this build has written the entries, or has checked them before."""
        try:
            return self._stamp.read_bytes() == self._build
        except OSError:
            return False

    @property
    def exists(self) -> bool:
        return self._file.exists()

    def num_held(self, hashes: Sequence[bytes]) -> int:
        held = self._old_blocks if self.is_offered else {}
        return next((index for index, key in enumerate(hashes) if key.hex() not in held), len(hashes))

    def restore(self, copy: Copy, copier: Copier) -> Copy:
        keys = copy.hashes[copy.first :]
        buffers = [HostBuffer(key, self._old_blocks[key.hex()], None) for key in keys[: self.num_held(keys)]]
        copier.to_device(copy.blocks[copy.first : copy.first + len(buffers)], buffers)()
        copy.num_restored = len(buffers)
        return copy

    def store(self, copy: Copy, copier: Copier) -> Copy:
        buffers = [
            HostBuffer(key, torch.empty(self._block_bytes, dtype=torch.uint8), None)
            for key in copy.hashes[copy.first :]
        ]
        copier.to_host(copy.blocks[copy.first :], buffers)()
        self._new_blocks |= {buffer.key.hex(): buffer.data for buffer in buffers}
        return copy

    def settle(self, *, has_passed: bool) -> None:
        """Unless the check has passed, it drops another build's entries, and becomes the witness itself.

        The stamp comes last, so that a crash in between leaves no entry trusted.
        """
        is_vouched_for = self.is_vouched_for
        if not (has_passed or is_vouched_for):
            self._file.unlink(missing_ok=True)
            if dropped := self._folder.clear():
                log.warning("Dropped %d NVMe entries of another build, which cannot be trusted", dropped)
        size = len(self._new_blocks) * self._block_bytes
        if not has_passed and 0 < size <= _MAX_SHARE_OF_TIER * self._folder.size:
            self._file.unlink(missing_ok=True)
            self._folder.count_side_files(extra=size)
            self._file.write_bytes(save(self._new_blocks))  # One that is cut short does not load.
        if not is_vouched_for:
            self._stamp.write_bytes(self._build)
        self._folder.count_side_files()

    @cached_property
    def _old_blocks(self) -> dict[str, torch.Tensor]:
        """The stored blocks, each [block_bytes], by the hex of their hashes."""
        with contextlib.suppress(OSError, SafetensorError):
            blocks = load(self._file.read_bytes())
            expected = ((self._block_bytes,), torch.uint8)
            return {key: block for key, block in blocks.items() if (block.shape, block.dtype) == expected}
        return {}
