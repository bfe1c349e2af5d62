# SPDX-License-Identifier: Apache-2.0
"""How a checkpoint stores one matrix: its tensors, and how they become one of our formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hostler_kernels.formats import Packed, Published

FLOATS = ("BF16", "F16", "F32")
Shape = tuple[int, ...]
SCALAR: list[Shape] = [(), (1,)]


class BadValuesError(Exception):
    """The tensor at this place among a layout's leaves holds what its format forbids."""

    def __init__(self, place: int, fault: str) -> None:
        self.place, self.fault = place, fault


class Leaf(NamedTuple):
    """The tensor `<module>.<name>`."""

    name: str
    dtypes: tuple[str, ...]
    shapes: Callable[[Shape], Sequence[Shape]]  # that it may have, given the matrix's


@dataclass(frozen=True)
class Layout:
    format: Published
    leaves: tuple[Leaf, ...]
    convert: Callable[..., Packed]  # takes the leaves


class Matrix(NamedTuple):
    layout: Layout
    shape: Shape
    names: list[str]  # of the leaves' tensors

    @classmethod
    def at(cls, module: str, layout: Layout, shape: Shape) -> "Matrix":
        return cls(layout, shape, [f"{module}.{leaf.name}" for leaf in layout.leaves])
