# SPDX-License-Identifier: Apache-2.0
"""A format holds a matrix of [outputs, inputs] as a few tensors. Leading axes are experts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hostler_kernels.draw import Draw

Packed = tuple[Tensor, ...]  # one for each of the format's fields


class Field(NamedTuple):
    """One entry stands for `rows` by `columns` weights; with no `columns`, for whole rows."""

    dtype: torch.dtype
    rows: int
    columns: int | None

    def shape(self, matrix: tuple[int, ...]) -> tuple[int, ...]:
        if len(matrix) == 1:
            return matrix
        *leading, outputs, inputs = matrix
        return (*leading, -(-outputs // self.rows), -(-inputs // (self.columns or inputs)))


class Format(ABC):
    name: ClassVar[str]
    cuts: ClassVar[tuple[int, int]]  # a matrix divides, or joins another, at multiples of these
    input_multiple: ClassVar[int] = 32

    @property
    @abstractmethod
    def fields(self) -> tuple[Field, ...]: ...

    @abstractmethod
    def decode(self, packed: Packed) -> Tensor:
        """The exact weights, in float32 unless they are stored as plain numbers."""

    @abstractmethod
    def random(self, draw: Draw, shape: tuple[int, ...], deviation: float) -> Packed: ...

    def narrow(self, packed: Packed, axis: int, start: int, length: int) -> Packed:
        """A view of a range of outputs (axis -2) or of inputs (axis -1)."""
        steps = [field.rows if axis == -2 else field.columns for field in self.fields]
        return tuple(
            tensor if step is None else tensor.narrow(axis, start // step, -(-length // step))
            for tensor, step in zip(packed, steps, strict=True)
        )


@dataclass(frozen=True)
class Plain(Format):
    dtype: torch.dtype
    name = "plain"
    cuts = (1, 1)
    input_multiple = 1

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(self.dtype, 1, 1),)

    def decode(self, packed: Packed) -> Tensor:
        return packed[0]

    def random(self, draw: Draw, shape: tuple[int, ...], deviation: float) -> Packed:
        return (draw.normal(*shape, scale=deviation, dtype=self.dtype),)
