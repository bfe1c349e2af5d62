# SPDX-License-Identifier: Apache-2.0
"""Measures how much memory a device holds, and bounds what it may hold."""

import gc
import resource
import sys
from typing import Protocol

import psutil
import torch

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.sizing import DRIVER_GROWTH, HOST_WORKSPACE, gpu_room, gpu_workspace
from hostler_engine.hardware import usable_host_memory
from hostler_engine.protocol.step import StepOutOfMemoryError
from hostler_kernels.runtime.device import Device, is_out_of_memory, limit_allocator


class Memory(Protocol):
    """One rank's view of its device's memory, in bytes."""

    total: int  # what the engine stays within

    def used(self) -> int:
        """Returns what is held, after releasing what is only cached. On a GPU it also resets the peak."""

    def peak(self) -> int:
        """Returns the most that has been held."""

    def workspace(self, measured: int) -> int:
        """Returns what to set aside for steps, given what the warm-up needed."""

    def enforce(self) -> None:
        """Makes an allocation past `total` fail from now on."""


def ran_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, inside a step or outside one."""
    return isinstance(error, StepOutOfMemoryError) or is_out_of_memory(error)


def gpu_size(posed_size: int | None) -> int:
    return posed_size or torch.accelerator.get_memory_info()[1]


class GPUMemory:
    """Counts the whole GPU, so other processes on it shrink the cache. `size` poses as a smaller GPU."""

    def __init__(self, device: Device, config: EngineConfig, size: int | None = None) -> None:
        self._device = device
        limit_allocator(device, size)
        self.total = gpu_room(config, gpu_size(size))

    def used(self) -> int:
        gc.collect()
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        return self.peak()

    def peak(self) -> int:
        outside, peak_inside = self._outside_and_peak_inside()
        return outside + peak_inside

    def workspace(self, measured: int) -> int:
        return gpu_workspace(measured)

    def enforce(self) -> None:
        limit = self.total - self._outside_and_peak_inside()[0] - DRIVER_GROWTH
        if limit <= 0:
            message = f"Other processes filled the {self._device.name} during the start. Stop them."
            raise HostlerError(Reason.INSUFFICIENT_MEMORY, message)
        limit_allocator(self._device, limit)

    def _outside_and_peak_inside(self) -> tuple[int, int]:
        """Returns the bytes held outside torch's allocator, and the most held inside it."""
        free, size = torch.accelerator.get_memory_info()
        stats = torch.accelerator.memory_stats()
        outside = size - free - stats.get("reserved_bytes.all.current", 0)
        return outside, stats.get("reserved_bytes.all.peak", 0)


class HostMemory:
    """The host's memory, less what is set aside for the DRAM tier. A node's ranks share it evenly."""

    def __init__(self, set_aside: int, num_ranks: int = 1) -> None:
        self.total = (usable_host_memory() - set_aside) // num_ranks
        self._num_ranks = num_ranks

    def used(self) -> int:
        gc.collect()
        if self._num_ranks > 1 and sys.platform == "linux":  # they share the pages of torch itself
            return psutil.Process().memory_full_info().pss
        return psutil.Process().memory_info().rss

    def peak(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def workspace(self, measured: int) -> int:
        return HOST_WORKSPACE // self._num_ranks

    def enforce(self) -> None:
        """Does nothing, since Linux enforces the cgroup's limit."""
