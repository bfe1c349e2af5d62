# SPDX-License-Identifier: Apache-2.0
"""Scratch memory that one engine's layers use in turn."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hostler_kernels.runtime.rounding import ceil_div

TensorType = tuple[tuple[int, ...], torch.dtype]  # a shape and a dtype
_ALIGNMENT = 256


def _aligned_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return ceil_div(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def bytes_for(types: Sequence[TensorType]) -> int:
    """The size of an arena that holds all of these tensors at once."""
    return sum(_aligned_bytes(shape, dtype) for shape, dtype in types)


class Arena:
    """One buffer. The screen reserves for every route, so it never moves once a graph holds its address."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._counters = torch.empty(0, dtype=torch.int32)

    @property
    def bytes(self) -> int:
        return len(self._memory)

    def reserve(self, size: int, device: torch.device) -> None:
        if size > self.bytes:
            self._memory = torch.empty(size, dtype=torch.uint8, device=device)

    def views(self, types: Sequence[TensorType]) -> list[Tensor]:
        """Tensors of these types, side by side from the buffer's start. They alias all earlier views."""
        tensors = []
        start = 0
        for shape, dtype in types:
            end = start + math.prod(shape) * dtype.itemsize
            tensors.append(self._memory[start:end].view(dtype).view(shape))
            start += _aligned_bytes(shape, dtype)
        return tensors

    def counters(self, count: int, device: torch.device) -> Tensor:
        """At least `count` zeros in int32, apart from the buffer. A kernel must leave them at zero."""
        if count > len(self._counters):
            self._counters = torch.zeros(count, dtype=torch.int32, device=device)
        return self._counters
