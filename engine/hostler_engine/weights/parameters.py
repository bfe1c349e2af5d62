# SPDX-License-Identifier: Apache-2.0
"""Layers claim their weights first and get them later, so that sizes and routes are known before any read."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from hostler_api.models.weight import Weight
from hostler_engine.parallel import ParallelContext

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5


class Source(Protocol):
    def read_into(self, target: Tensor, weight: Weight, parallel: ParallelContext) -> None:
        """Fills `target` with this rank's slice of `weight`."""

    def identity(self) -> str:
        """Differs whenever anything read so far would."""


def own_slice(whole: Tensor, weight: Weight, parallel: ParallelContext) -> Tensor:
    return whole if weight.split is None else whole.chunk(parallel.ranks, weight.split)[parallel.rank]


@dataclass
class Parameter:
    """Named parts that one product reads, one after another along their output features."""

    parts: tuple[Weight, ...]
    shape: tuple[int, ...]
    value: Tensor = field(init=False)


class Parameters:
    def __init__(self, weights: Iterable[Weight], dtype: torch.dtype, parallel: ParallelContext) -> None:
        self._weights = {weight.name: weight for weight in weights}
        self._dtype = dtype
        self._parallel = parallel
        self._claimed: dict[tuple[str, ...], Parameter] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def claim(self, *names: str) -> Parameter:
        parts = tuple(self._weights[name] for name in names)
        shapes = [part.local_shape(self._parallel.ranks) for part in parts]
        shape, axis = list(shapes[0]), parts[0].row_axis
        shape[axis] = sum(each[axis] for each in shapes)
        return self._claimed.setdefault(names, Parameter(parts, tuple(shape)))

    @property
    def bytes(self) -> int:
        return sum(torch.Size(each.shape).numel() for each in self._claimed.values()) * self._dtype.itemsize

    def load(self, source: Source, place: torch.device) -> None:
        started = reported = time.monotonic()
        total, loaded = self.bytes, 0
        for parameter in self._claimed.values():
            parameter.value = torch.empty(parameter.shape, dtype=self._dtype, device=place)
            axis = parameter.parts[0].row_axis
            sizes = [part.local_shape(self._parallel.ranks)[axis] for part in parameter.parts]
            for part, target in zip(parameter.parts, parameter.value.split(sizes, axis), strict=True):
                source.read_into(target, part, self._parallel)
            loaded += parameter.value.nbytes
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                log.info("Loading weights: %d%% of %.2f GiB", 100 * loaded // total, total / 2**30)
        log.info("Loaded %.2f GiB of weights in %.1f s", total / 2**30, time.monotonic() - started)
