# SPDX-License-Identifier: Apache-2.0
"""One weight of a model: its shape, its shards under tensor parallelism (TP), and its checkpoint tensor."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from hostler_kernels.runtime.rounding import ceil_div

# "output" is a projection that writes to the residual stream.
Role = Literal["embedding", "norm", "bias", "projection", "output", "vector", "integers"]
# How a GPU holds a weight. "stored" keeps a quantized format. "plain" and "host" take the engine's dtype.
HeldAs = Literal["stored", "plain", "float32", "int64", "host", "host-fp8"]

# A matrix is [outputs, inputs], and a layer's experts are [experts, outputs, inputs].
OUTPUT_AXIS = -2
INPUT_AXIS = -1
_PADDING_MULTIPLE = 128  # It is whole scale groups of every format, and whole tiles of every route.


class AxisRange(NamedTuple):
    """A range of indices along one axis of a weight."""

    start: int
    length: int


class GroupMember(NamedTuple):
    """The place of a weight among several like it, which TP ranks divide without splitting any."""

    number: int
    group_size: int


@dataclass(frozen=True)
class CheckpointTensor:
    """The tensor that holds a weight. If its name has `{expert}`, each expert has one."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0  # Where the weight starts, in a tensor that holds several.
    row_step: int = 1  # At 2, its rows alternate with another weight's.
    is_transposed: bool = False  # The tensor has the last two axes of `shape` in the other order.
    slices: int = 0  # The number of modules, `rank0` and up, that divide the weight as TP ranks do.

    @property
    def by_expert(self) -> bool:
        return "{expert}" in self.name

    def modules(self, expert: int = 0) -> list[str]:
        """Returns the module of each rank slice, or the one module of an unsliced matrix."""
        module = self.name.format(expert=expert).rpartition(".")[0]
        return [f"{module}.rank{rank}" for rank in range(self.slices)] or [module]


@dataclass(frozen=True, kw_only=True)
class Weight:
    name: str  # The engine's name for it, such as "3.q". Dummy weights and the weights' digest depend on it.
    shape: tuple[int, ...]
    role: Role
    stored: CheckpointTensor
    layer: int | None = None
    held_as: HeldAs = "stored"
    quantizable: bool | None = None  # None makes a matrix quantizable if TP splits it.

    split_axis: int | None = None  # The axis that TP splits, counted from the end. None replicates it.
    sections: tuple[int, ...] = ()  # The parts of that axis, if each is split by itself.
    num_kv_heads: int = 0  # The KV heads along that axis. Ranks that outnumber them replicate them.
    is_vocab_table: bool = False  # Ranks replicate the embedding or the head if they cannot split it.
    member: GroupMember | None = None
    padded_axes: tuple[int, ...] = ()  # Each shard is filled up with zeros along these, to a multiple of 128.
    spare_outputs: int = 0  # The rows of zeros that follow a matrix's own.

    expected_values: tuple[int, ...] = ()  # The values of an integer weight that the config decides.
    distinct_below: int = 0  # The integers of each row must differ, and lie below this.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def device_bytes(self, itemsize: int) -> int:
        """Returns the device memory that the weight takes when it is not quantized."""
        return self.size * {"float32": 4, "int64": 8, "host": 0, "host-fp8": 0}.get(self.held_as, itemsize)

    def host_bytes(self, itemsize: int) -> int:
        return self.size * {"host": itemsize, "host-fp8": 1}.get(self.held_as, 0)

    @property
    def is_matrix(self) -> bool:
        return self.role in ("projection", "output")

    @property
    def is_quantizable(self) -> bool:
        """Whether quantization applies. It leaves out the embedding, the head and the routers."""
        if not self.is_matrix or self.held_as != "stored":
            return False
        return self.split_axis is not None if self.quantizable is None else self.quantizable

    @property
    def stored_count(self) -> int:
        """The number of checkpoint matrices that make up the weight."""
        return self.shape[0] if self.stored.by_expert else 1

    def expert_module(self, expert: int) -> str:
        """Returns an expert's module in an EXL3 checkpoint, even if this checkpoint stacks its experts."""
        if self.stored.by_expert:
            return self.stored.modules(expert)[0]
        moe_module = self.stored.name.rsplit(".", 2)[0].removesuffix(".experts")
        return f"{moe_module}.experts.{expert}.{self.name.rpartition('.')[2]}_proj"

    @property
    def output_axis(self) -> int:
        """The axis of output features, along which the weights of a fused projection are concatenated."""
        if self.split_axis == -3:  # The channels of a convolution.
            return -3
        return -1 if self.role == "bias" else -min(2, len(self.shape))

    def num_shards(self, tp_size: int) -> int:
        """Returns the number of different shards that the ranks hold."""
        return 1 if self.split_axis is None else min(tp_size, self.num_kv_heads or tp_size)

    def shard_shape(self, tp_size: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.split_axis is not None:
            shape[self.split_axis] = ceil_div(shape[self.split_axis], self.num_shards(tp_size))
        for axis in self.padded_axes:
            shape[axis] += -shape[axis] % _PADDING_MULTIPLE
        if self.spare_outputs:
            shape[OUTPUT_AXIS] += self.spare_outputs
        return tuple(shape)

    def fused_after(self, outputs: int) -> "Weight":
        """Pads a matrix that ends a fused projection, so that the whole has a multiple of 8 outputs.

        With any other number, cuBLAS falls back on kernels that take up to nine times as long.
        """
        return replace(self, spare_outputs=-(outputs + self.shape[OUTPUT_AXIS]) % 8)

    def shard_ranges(self, rank: int, tp_size: int) -> list[AxisRange]:
        """Returns a rank's range of each section of the split axis, or none if it holds the whole weight."""
        num_shards = self.num_shards(tp_size)
        shard = rank * num_shards // tp_size
        if num_shards > 1 and self.split_axis in self.padded_axes:  # The last ranks get less, or nothing.
            size, padded = self.shape[self.split_axis], self.shard_shape(tp_size)[self.split_axis]
            return [AxisRange(shard * padded, max(0, min(padded, size - shard * padded)))]
        sections = self._split_sections(tp_size)
        starts = itertools.accumulate(sections, initial=0)
        return [
            AxisRange(start + shard * size // num_shards, size // num_shards)
            for start, size in zip(starts, sections, strict=False)
        ]

    def splits_evenly(self, tp_size: int, granularity: int) -> bool:
        """Whether the size of every shard is a multiple of `granularity`."""
        unit = self.num_shards(tp_size) * granularity
        if self.split_axis in self.padded_axes:
            return _PADDING_MULTIPLE % granularity == 0
        return all(size % unit == 0 for size in self._split_sections(tp_size))

    def under_tp(self, tp_size: int, granularity: int) -> "Weight":
        """Returns the weight as the ranks hold it: a vocabulary that does not split evenly is replicated."""
        if self.is_vocab_table and not self.splits_evenly(tp_size, granularity):
            return replace(self, split_axis=None)
        return self

    def is_on_rank(self, rank: int, tp_size: int) -> bool:
        return self.member is None or self.member.number * tp_size // self.member.group_size == rank

    def _split_sections(self, tp_size: int) -> tuple[int, ...]:
        if self.split_axis is None or self.num_shards(tp_size) == 1:
            return ()
        return self.sections or (self.shape[self.split_axis],)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The place of a component in its model. It names the component's weights and cache regions."""

    hidden_size: int
    prefix: str = ""  # The start of the engine's names, such as "3.".
    module: str = ""  # The start of the checkpoint's names, such as "model.layers.3".
    layer: int | None = None

    def inside(self, module: str, prefix: str = "") -> "Scope":
        return replace(self, prefix=self.prefix + prefix, module=self.stored_name(module).removesuffix("."))

    def name(self, name: str) -> str:
        return self.prefix + name

    def stored_name(self, name: str) -> str:
        return f"{self.module}.{name}" if self.module else name

    def weight(
        self,
        name: str,
        tensor: str,
        shape: tuple[int, ...],
        role: Role,
        *,
        split_axis: int | None = None,
        held_as: HeldAs = "stored",
    ) -> Weight:
        """Returns a weight that fills one checkpoint tensor."""
        return Weight(
            name=self.name(name),
            shape=shape,
            role=role,
            stored=CheckpointTensor(self.stored_name(tensor), shape),
            layer=self.layer,
            split_axis=split_axis,
            held_as=held_as,
        )

    def replicated(
        self, name: str, module: str, outputs: int, inputs: int, *, quantizable: bool = False
    ) -> Weight:
        """Returns a matrix that every TP rank holds in full."""
        weight = self.weight(name, f"{module}.weight", (outputs, inputs), "projection")
        return replace(weight, quantizable=True) if quantizable else weight

    def column_parallel(self, name: str, module: str, outputs: int, inputs: int) -> Weight:
        """Returns a matrix whose outputs TP splits."""
        return self.weight(name, f"{module}.weight", (outputs, inputs), "projection", split_axis=OUTPUT_AXIS)

    def row_parallel(self, name: str, module: str, outputs: int, inputs: int) -> Weight:
        """Returns a matrix whose inputs TP splits, so that an all-reduce follows its product."""
        return self.weight(name, f"{module}.weight", (outputs, inputs), "output", split_axis=INPUT_AXIS)

    def vocab_table(self, name: str, module: str, vocab_size: int, role: Role) -> Weight:
        """Returns the embedding or the head."""
        shape = (vocab_size, self.hidden_size)
        weight = self.weight(name, f"{module}.weight", shape, role, split_axis=OUTPUT_AXIS)
        return replace(weight, is_vocab_table=True, quantizable=False)

    def norm(self, name: str, module: str, size: int, *, zero_centered: bool = False) -> Weight:
        """Returns a norm's gain. A zero-centered one is stored less one, so it counts as a plain vector."""
        return self.weight(name, f"{module}.weight", (size,), "vector" if zero_centered else "norm")

    def float32(
        self, name: str, tensor: str, shape: tuple[int, ...], *, split_axis: int | None = None
    ) -> Weight:
        """Returns a small weight that keeps its full precision."""
        return self.weight(name, tensor, shape, "vector", split_axis=split_axis, held_as="float32")


def with_bias(matrix: Weight, has_bias: bool) -> list[Weight]:
    """Returns a matrix and, if it has one, its bias, which is split with the matrix's outputs."""
    if not has_bias:
        return [matrix]
    shape = matrix.shape[:1]
    bias = replace(
        matrix,
        name=f"{matrix.name}.bias",
        shape=shape,
        role="bias",
        stored=CheckpointTensor(f"{matrix.stored.name.rpartition('.')[0]}.bias", shape),
        split_axis=-1 if matrix.split_axis == OUTPUT_AXIS else None,
    )
    return [matrix, bias]
