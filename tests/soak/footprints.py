# SPDX-License-Identifier: Apache-2.0
"""The memory and the file descriptors of processes over time."""

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

import psutil

_MOST_GROWTH = 0.05
_MOST_NEW_FILES = 4  # Connections come and go.


@dataclass(frozen=True)
class Trend:
    name: str
    minutes: float
    mebibytes: tuple[float, float]
    files: tuple[float, float]

    @property
    def is_flat(self):
        grew = self.mebibytes[1] > self.mebibytes[0] * (1 + _MOST_GROWTH)
        return not grew and self.files[1] <= self.files[0] + _MOST_NEW_FILES

    def __str__(self):
        return "{}, {:.0f} min: {:.0f} to {:.0f} MiB, {:.0f} to {:.0f} files".format(
            self.name, self.minutes, *self.mebibytes, *self.files
        )


class Footprints:
    def __init__(self):
        self._samples = defaultdict(list)

    def sample(self, name, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            own = (memory.rss - memory.shared) / 2**20  # The kernel takes mapped files back at will.
            self._samples[process].append((name, (time.monotonic(), own, process.num_fds())))

    def trends(self, least_seconds):
        """Medians of the second third of each stint and of the last. In the first, caches fill."""
        found = []
        for name, samples in self._stints():
            lifetime, third = samples[-1][0] - samples[0][0], len(samples) // 3
            if lifetime >= least_seconds and third:
                parts = samples[third:-third], samples[-third:]
                memory, files = (
                    tuple(statistics.median(sample[column] for sample in part) for part in parts)
                    for column in (1, 2)
                )
                found.append(Trend(name, lifetime / 60, memory, files))
        return found

    def _stints(self):
        """A process that changes its role starts anew, even in a role that it had before."""
        for named in self._samples.values():
            for name, stint in itertools.groupby(named, key=lambda each: each[0]):
                yield name, [sample for _, sample in stint]
