# SPDX-License-Identifier: Apache-2.0
"""What every weight format has. A format holds a matrix of [outputs, inputs] as a few tensors.

Any leading axes of a matrix's shape are experts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from hostler_kernels.formats.weight_layout import Field, TensorLayout, tiled_tensors
from hostler_kernels.runtime.arena import TensorType
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.rounding import ceil_div

Packed = tuple[Tensor, ...]  # in the order of the format's `tensors`


def in_torch(tensors: Iterable[TensorLayout]) -> list[TensorType]:
    return [(shape, getattr(torch, dtype)) for shape, dtype in tensors]


class Format(ABC):
    name: ClassVar[str]

    @property
    def gathers_inputs(self) -> bool:
        """Whether it holds its columns in another order than the inputs', which its last tensor gives."""
        return False

    @abstractmethod
    def tensors(self, shape: tuple[int, ...]) -> list[TensorType]: ...

    @abstractmethod
    def decode(self, packed: Packed) -> Tensor:
        """Returns the exact weights: in float32, unless they are stored as plain numbers."""

    @abstractmethod
    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed: ...

    def bytes(self, shape: tuple[int, ...]) -> int:
        return sum(math.prod(sizes) * dtype.itemsize for sizes, dtype in self.tensors(shape))


class CheckpointFormat(Format):
    """A format that a checkpoint's matrices load as, and that can be sharded."""

    input_multiple: ClassVar[int] = 32
    joins: ClassVar[bool] = True  # matrices that share their inputs can be multiplied as one

    @property
    @abstractmethod
    def cuts(self) -> tuple[int, int]:
        """The multiples of outputs and of inputs at which a matrix can be split, or joined to another."""

    @abstractmethod
    def narrow(self, packed: Packed, axis: int, start: int, length: int) -> Packed:
        """Takes a range of outputs (axis -2) or of inputs (axis -1). Where the format joins, it is a view."""

    def of_shard(self, inputs: int, shard_inputs: int) -> Self:
        """Returns the format of a shard that has only some of a matrix's inputs."""
        return self

    def joins_with(self, other: "CheckpointFormat") -> bool:
        return self.joins and self == other


@dataclass(frozen=True)
class Prepacked(Format):
    """A checkpoint's format, rearranged at load for the routes that ask for it."""

    source: Format

    @property
    def gathers_inputs(self) -> bool:
        return self.source.gathers_inputs

    @abstractmethod
    def prepack(self, packed: Packed) -> Packed: ...

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        return self.prepack(self.source.random(rng, shape, deviation))


class TiledFormat(CheckpointFormat):
    """A format whose tensors each have one entry for each rectangle of weights."""

    @property
    @abstractmethod
    def fields(self) -> tuple[Field, ...]: ...

    def tensors(self, shape: tuple[int, ...]) -> list[TensorType]:
        return in_torch(tiled_tensors(self.fields, shape))

    def narrow(self, packed: Packed, axis: int, start: int, length: int) -> Packed:
        steps = [field.rows if axis == -2 else field.columns for field in self.fields]
        return tuple(
            tensor if step is None else tensor.narrow(axis, start // step, ceil_div(length, step))
            for tensor, step in zip(packed, steps, strict=True)
        )


@dataclass(frozen=True)
class Plain(TiledFormat):
    dtype: torch.dtype
    name = "plain"
    cuts = (1, 1)
    input_multiple = 1

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(str(self.dtype).removeprefix("torch."), 1, 1),)

    def decode(self, packed: Packed) -> Tensor:
        return packed[0]

    def random(self, rng: RandomInputs, shape: tuple[int, ...], deviation: float) -> Packed:
        return (rng.normal(*shape, scale=deviation, dtype=self.dtype),)
