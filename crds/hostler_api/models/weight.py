# SPDX-License-Identifier: Apache-2.0
"""One tensor of a model, and where a checkpoint keeps it."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# An output projection writes to the residual stream.
Role = Literal["embedding", "norm", "bias", "projection", "output", "vector", "integers"]


class Span(NamedTuple):
    start: int
    length: int


@dataclass(frozen=True)
class Stored:
    """A checkpoint tensor. With `{expert}` in its name, there is one for each expert."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0  # where the weight starts, in a tensor that holds several
    slices: int = 0  # modules `rank0` and up, which divide the weight as tensor ranks do

    @property
    def by_expert(self) -> bool:
        return "{expert}" in self.name

    def modules(self, expert: int = 0) -> list[str]:
        """The names that the tensors of each slice, or of the whole matrix, start with."""
        module = self.name.format(expert=expert).rpartition(".")[0]
        return [f"{module}.rank{rank}" for rank in range(self.slices)] or [module]


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    role: Role
    stored: Stored
    split: int | None = None  # the axis that tensor ranks divide, counted from the end; None copies it
    sections: tuple[int, ...] = ()  # the runs of that axis that are each divided, if it has several
    kv_heads: int = 0  # along that axis; ranks that outnumber them share them
    by_token: bool = False  # its rows are the vocabulary, and ranks copy it where they cannot divide that
    one_of: tuple[int, int] | None = None  # its place among several like it, which ranks deal out whole
    quantizable: bool | None = None  # by default, if ranks divide it
    # On a GPU. Plain numbers take the engine's type, on the device or on the host.
    held_as: Literal["stored", "plain", "float32", "int64", "host", "host-fp8"] = "stored"
    equals: tuple[int, ...] = ()  # integers that the config decides
    distinct_below: int = 0  # each row's integers differ, and lie below this

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def device_bytes(self, itemsize: int) -> int:
        """Unless it is quantized."""
        return self.size * {"float32": 4, "int64": 8, "host": 0, "host-fp8": 0}.get(self.held_as, itemsize)

    def host_bytes(self, itemsize: int) -> int:
        return self.size * {"host": itemsize, "host-fp8": 1}.get(self.held_as, 0)

    @property
    def is_layer_product(self) -> bool:
        """These are what gets quantized: not the embedding, the head or a router."""
        is_matrix = self.role in ("projection", "output") and self.held_as == "stored"
        return is_matrix and (self.split is not None if self.quantizable is None else self.quantizable)

    @property
    def stored_count(self) -> int:
        return self.shape[0] if self.stored.by_expert else 1

    def expert_module(self, expert: int) -> str:
        """Where an EXL3 checkpoint keeps one expert's matrix, although this one may stack them."""
        if self.stored.by_expert:
            return self.stored.modules(expert)[0]
        stem = self.stored.name.rsplit(".", 2)[0].removesuffix(".experts")
        return f"{stem}.experts.{expert}.{self.name.rpartition('.')[2]}_proj"

    @property
    def row_axis(self) -> int:
        """The axis of output features, along which the parts of one product join."""
        return -min(2, len(self.shape))

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.split is not None:
            shape[self.split] //= self.shares(ranks)
        return tuple(shape)

    def shares(self, ranks: int) -> int:
        """How many different ones those ranks hold."""
        return 1 if self.split is None else min(ranks, self.kv_heads or ranks)

    def spans(self, rank: int, ranks: int) -> list[Span]:
        """A rank's share, along `split`. Empty where it holds the whole."""
        shares = self.shares(ranks)
        if self.split is None or shares == 1:
            return []
        sections, own = self.sections or (self.shape[self.split],), rank * shares // ranks
        starts = itertools.accumulate(sections, initial=0)
        return [
            Span(at + own * size // shares, size // shares)
            for at, size in zip(starts, sections, strict=False)
        ]

    def divides(self, ranks: int, multiple: int) -> bool:
        """Whether every share is made of whole blocks of that size."""
        shares = self.shares(ranks)
        if self.split is None or shares == 1:
            return True
        return not any(size % (shares * multiple) for size in self.sections or (self.shape[self.split],))

    def among(self, ranks: int, multiple: int) -> "Weight":
        """As that many ranks hold it, if its format is cut only at multiples of that size."""
        return replace(self, split=None) if self.by_token and not self.divides(ranks, multiple) else self

    def is_on(self, rank: int, ranks: int) -> bool:
        return self.one_of is None or self.one_of[0] * ranks // self.one_of[1] == rank


def whole(name: str, stored: str, shape: tuple[int, ...], role: Role, split: int | None = None) -> Weight:
    """A weight that is all of one tensor."""
    return Weight(name, shape, role, Stored(stored, shape), split)


def token_table(name: str, stored: str, shape: tuple[int, int], role: Role) -> Weight:
    """The embedding or the head."""
    return replace(whole(name, stored, shape, role, -2), by_token=True, quantizable=False)
