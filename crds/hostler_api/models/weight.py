# SPDX-License-Identifier: Apache-2.0
"""One tensor of a model, and where a checkpoint keeps it."""

import math
from dataclasses import dataclass
from typing import Literal

# An output projection writes to the residual stream.
Role = Literal["embedding", "norm", "bias", "projection", "output"]


@dataclass(frozen=True)
class Stored:
    """A checkpoint tensor. With `{expert}` in its name, there is one for each expert."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0  # where the weight starts, in a tensor that holds several

    @property
    def by_expert(self) -> bool:
        return "{expert}" in self.name


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    role: Role
    stored: Stored
    split: int | None = None  # the axis that tensor ranks divide, counted from the end; None copies it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_axis(self) -> int:
        """The axis of output features, along which the parts of one product join."""
        return -min(2, len(self.shape))

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.split is not None:
            shape[self.split] //= ranks
        return tuple(shape)
