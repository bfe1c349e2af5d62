# SPDX-License-Identifier: Apache-2.0
"""A model's weights, from the tensors that a checkpoint has for them.

Opening a checkpoint finds each weight's matrices, and checks their tensors' names, dtypes and shapes.
Reading plans the bytes of each shard, reads them ahead on threads, checks their values, and repacks them.
"""

import itertools
import operator
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from hostler_api.checkpoints.layouts import FLOATS
from hostler_api.checkpoints.spare_tensors import check_no_trellis_tables, is_placeholder_bias, is_unused
from hostler_api.errors import HostlerError
from hostler_api.garbage import gc_paused
from hostler_api.models.spec import ModelSpec
from hostler_api.models.weight import INPUT_AXIS, AxisRange, Weight
from hostler_api.reasons import Reason
from hostler_engine.weights.exl3_layouts import SlicedExperts, find_matrix
from hostler_engine.weights.files import TensorFiles
from hostler_engine.weights.index import corrupt
from hostler_engine.weights.integer_layouts import find_layout
from hostler_engine.weights.layout import TORCH_DTYPES, Layout, Matrix, TensorSpec
from hostler_engine.weights.reader import FileRegion, Reader
from hostler_engine.weights.scaled_layouts import FP8_TABLE, PLAIN, TRANSPOSED, layout_of
from hostler_engine.weights.shards import ShardRequest, rank_slicing
from hostler_engine.weights.slicing import concatenate, every_nth_row, slice_tensor
from hostler_engine.weights.value_checks import ValueChecks, integer_check
from hostler_kernels.formats.base import CheckpointFormat, Packed, Plain
from hostler_kernels.formats.exl3 import EXL3, MixedEXL3
from hostler_kernels.formats.weight_layout import padded

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_READER = Reader()
_BATCH_BYTES = 2**28  # To check and repack a batch takes a few times its size on the device.


class _Batch(NamedTuple):
    """Matrices whose tensors are alike, so that they are read, checked and repacked as one."""

    matrices: dict[int, Matrix]  # By their indices among the weight's matrices.
    layout: Layout  # Theirs, for the inputs that are wanted.
    views: list[Tensor]  # Tensors with no data, which say what is wanted of each of the layout's tensors.
    regions: list[FileRegion]


class _Piece(NamedTuple):
    """The plan for reading one range of a weight."""

    batches: list[_Batch]
    slices_per_expert: int
    num_rows: int


class Checkpoint:
    """Opening it checks that no tensor is missing, extra or of the wrong shape, before any weight is read."""

    @gc_paused()  # It makes up to a million objects.
    def __init__(
        self, folder: Path, model: ModelSpec, checked: slice = slice(None), reader: Reader = _READER
    ) -> None:
        """A node's ranks each verify the checksums of some files, which `checked` picks."""
        self.files = TensorFiles(folder, model.canonical_name)
        self.reader = reader
        self.bytes_read = 0
        self._checked_files = checked
        self._digest = xxhash.xxh3_128()
        skipped = model.skipped_prefixes
        check_no_trellis_tables(name for name in self.files.entries if not name.startswith(skipped))
        model = model.as_stored(self.files.entries)
        self.model = replace(model, tied_head=False) if model.tied_head and self._has_own_head() else model
        model.check_draft_weights(self.files.entries)
        slices = model.quantization.slices if model.quantization else None
        self._sliced_experts = SlicedExperts(slices, folder, self.files) if slices else None
        weights = list(self.model.weights())
        # For each weight and each of its experts, the slices. Most have one expert of one slice.
        self._matrices = {weight.name: self._find_matrices(weight) for weight in weights}
        self._formats = {weight.name: self._find_format(weight) for weight in weights}
        self._check_headers()

    def format_of(self, weight: Weight) -> CheckpointFormat:
        return self._formats[weight.name]

    def read(
        self, weight: Weight, device: torch.device, dtype: torch.dtype, ranges: Sequence[AxisRange] = ()
    ) -> Packed:
        (packed,) = self._read([(weight, ranges)], device)
        return packed

    def read_all(
        self, requests: Iterable[ShardRequest], device: torch.device, dtype: torch.dtype
    ) -> Generator[Packed, None, None]:
        with self.files.checksums.checking(max(1, self.reader.threads // 2), self._checked_files):
            yield from self._read(requests, device)

    def identity(self) -> str:
        return self._digest.hexdigest()

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def _has_own_head(self) -> bool:
        """As in `transformers`, a head that differs from the embedding overrules the config."""
        files = self.files
        if any(f"lm_head.{codes}" in files.entries for codes in ("trellis", "qweight", "weight_packed")):
            return True
        if not files.entries.keys() >= {_HEAD, _EMBEDDING}:
            return False
        # A head of another dtype counts as its own, so that the check of its header refuses it.
        are_floats = all(files.dtype_of(name) in FLOATS for name in (_HEAD, _EMBEDDING))
        return not (are_floats and files.tensor(_HEAD).equal(files.tensor(_EMBEDDING)))

    def _find_matrices(self, weight: Weight) -> list[list[Matrix]]:
        if self._sliced_experts and weight.stored.slices:
            return self._sliced_experts.find(weight)
        modules = [weight.stored.modules(expert)[0] for expert in range(weight.stored_count)]
        shape = weight.stored.shape
        is_exl3 = f"{modules[0]}.trellis" in self.files.entries
        if weight.role == "integers":
            spec = TensorSpec("", ("I64", "I32"), lambda _: [shape], integer_check(weight))
            return [[Matrix(Layout(Plain(torch.int64), (spec,), PLAIN.convert), shape, [weight.stored.name])]]
        if weight.held_as == "host-fp8":
            return [[Matrix.at(modules[0], FP8_TABLE, shape)]]
        if not weight.is_matrix:
            # EXL3 pads a bias with its matrix.
            spec = TensorSpec("", FLOATS, lambda size: [size, (padded(size[0]),)] if is_exl3 else [size])
            layout = Layout(PLAIN.format, (spec,), PLAIN.convert)
            names = (weight.stored.name.format(expert=expert) for expert in range(weight.stored_count))
            return [[Matrix(layout, shape, [name])] for name in names]
        if is_exl3 and len(shape) == 2:
            return [[find_matrix(module, shape, self.files)] for module in modules]
        if weight.stored.is_transposed:
            return [[Matrix.at(modules[0], TRANSPOSED, shape)]]
        integers = find_layout(modules, shape, self.files, self.model.recipe)
        layout = integers or layout_of(modules[0], shape, self.files.type_of)
        return [[Matrix.at(module, layout, shape)] for module in modules]

    def _find_format(self, weight: Weight) -> CheckpointFormat:
        experts = [slices[0] for slices in self._matrices[weight.name]]
        first = experts[0].layout.format
        if not (isinstance(first, EXL3) and weight.stored.by_expert):
            return first
        half_bits = []
        for expert in experts:
            format = expert.layout.format
            if not isinstance(format, EXL3) or format.codebook != first.codebook:
                name = expert.tensor_names[0]
                message = f"The tensor {name} differs in codebook from expert 0's. Use another model."
                raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
            half_bits.append(format.half_bits)
        return MixedEXL3.of(first.codebook, half_bits, rank_slicing(weight))

    def _check_headers(self) -> None:
        matrices = [matrix for experts in self._matrices.values() for slices in experts for matrix in slices]
        for indices in self._group_alike(matrices):
            self._check_matrix(matrices[indices[0]])
        used = {name for matrix in matrices for name in matrix.tensor_names} | {_HEAD}
        skipped_prefixes = self.model.skipped_prefixes
        for name in itertools.filterfalse(used.__contains__, self.files.entries):
            if name.startswith(skipped_prefixes) or is_unused(name):
                continue
            if not is_placeholder_bias(name, self.files.entries) or self.files.tensor(name).any():
                raise corrupt(f"config.json has no place for the tensor {name}, so it does not match")

    def _check_matrix(self, matrix: Matrix) -> None:
        for name, spec in zip(matrix.tensor_names, matrix.layout.tensors, strict=True):
            stored = self.files.entries[name].type
            if stored.dtype not in spec.dtypes:
                remedy = f"Use a checkpoint with {', '.join(spec.dtypes)}."
                message = f"The tensor {name} is stored as {stored.dtype}. {remedy}"
                raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
            shapes = spec.shapes(matrix.shape)
            if stored.shape not in shapes:
                implied = f"config.json implies {list(shapes[0])}"
                raise corrupt(f"The tensor {name} has the shape {list(stored.shape)}, but {implied}")

    def _group_alike(self, matrices: Iterable[Matrix]) -> Iterable[list[int]]:
        """Returns the matrices' indices, in groups of one layout whose tensors have one dtype and shape."""
        # This runs over a million tensors, so the inner loop is left to `map`.
        entry_of = self.files.entries.__getitem__
        type_of = operator.attrgetter("type")
        groups: dict[object, list[int]] = {}
        try:
            for index, (layout, shape, names) in enumerate(matrices):
                groups.setdefault((layout, shape, *map(type_of, map(entry_of, names))), []).append(index)
        except KeyError as error:
            raise corrupt(f"The weight files lack the tensor {error.args[0]}") from None
        return groups.values()

    def _read(self, requests: Iterable[ShardRequest], device: torch.device) -> Iterator[Packed]:
        plans, plans_ahead = itertools.tee(
            (weight, self._plan(weight, ranges)) for weight, ranges in requests
        )
        batches = (batch for _, pieces in plans_ahead for piece in pieces for batch in piece.batches)
        regions = (region for batch in batches for region in batch.regions)
        checks = ValueChecks()
        with closing(self.reader.read(self.files.folder, regions, device, self._digest)) as arriving:
            for weight, pieces in plans:
                self._digest.update(weight.name.encode())
                packed = [self._repack(weight, piece, arriving, checks) for piece in pieces]
                yield concatenate(self.format_of(weight), packed, weight.shape, weight.split_axis or 0)
        checks.wait()

    def _plan(self, weight: Weight, ranges: Sequence[AxisRange]) -> list[_Piece]:
        if not ranges or weight.split_axis is None:
            return [self._plan_piece(weight, {})]
        return [self._plan_piece(weight, {weight.split_axis: wanted}) for wanted in ranges]

    def _plan_piece(self, weight: Weight, range_by_axis: dict[int, AxisRange]) -> _Piece:
        stored = weight.stored
        experts = self._matrices[weight.name]
        output_axis = weight.output_axis
        rows = range_by_axis.get(output_axis, AxisRange(0, weight.shape[output_axis]))
        slicing = rank_slicing(weight)
        if slicing and range_by_axis:  # A shard is made of whole slices.
            axis, slice_size = slicing
            start, length = range_by_axis.pop(axis)
            experts = [slices[start // slice_size : (start + length) // slice_size] for slices in experts]
        elif stored.row_step > 1:  # It is read with the rows in between, which `_repack` drops.
            range_by_axis[output_axis] = AxisRange(
                stored.row_step * rows.start, stored.row_step * rows.length
            )
        elif rows.length < stored.shape[output_axis]:
            range_by_axis[output_axis] = AxisRange(stored.first_row + rows.start, rows.length)
        matrices = [matrix for slices in experts for matrix in slices]
        batches = [
            batch
            for indices in self._group_alike(matrices)
            for batch in self._plan_batches(matrices, indices, range_by_axis)
        ]
        return _Piece(batches, slices_per_expert=len(experts[0]), num_rows=rows.length)

    def _plan_batches(
        self, matrices: list[Matrix], indices: list[int], range_by_axis: dict[int, AxisRange]
    ) -> Iterator[_Batch]:
        """Divides the matrices at `indices`, which are alike, into batches of a bounded size."""
        entry_of = self.files.entries.__getitem__
        example = matrices[indices[0]]
        views = []
        for name, spec in zip(example.tensor_names, example.layout.tensors, strict=True):
            stored = entry_of(name).type
            whole = torch.empty(stored.shape, dtype=TORCH_DTYPES[stored.dtype], device="meta")
            views.append(slice_tensor(whole, spec, example.shape, range_by_axis))
        layout = example.layout
        if layout.for_inputs and INPUT_AXIS in range_by_axis:
            layout = layout.for_inputs(range_by_axis[INPUT_AXIS])
        batch_size = max(1, _BATCH_BYTES // sum(view.nbytes for view in views))
        for first in range(0, len(indices), batch_size):
            batch = {index: matrices[index] for index in indices[first : first + batch_size]}
            by_tensor = zip(*(map(entry_of, matrix.tensor_names) for matrix in batch.values()), strict=True)
            starts = ([(entry.file, entry.start) for entry in entries] for entries in by_tensor)
            yield _Batch(batch, layout, views, list(map(FileRegion.of, starts, views)))

    def _repack(
        self, weight: Weight, piece: _Piece, arriving: Iterator[Tensor], checks: ValueChecks
    ) -> Packed:
        """Takes a piece's bytes from `arriving`, and returns them in the weight's format."""
        format = self.format_of(weight)
        stacks = [self._convert(batch, arriving, checks) for batch in piece.batches]
        if not weight.stored.by_expert:
            matrix = tuple(stacked[0] for stacked in stacks[0])
            if weight.stored.row_step > 1:
                return every_nth_row(
                    matrix, weight.output_axis, weight.stored.first_row, weight.stored.row_step
                )
            return format.narrow(matrix, weight.output_axis, 0, piece.num_rows)  # EXL3 pads its rows.
        if len(stacks) == 1 and not isinstance(format, MixedEXL3):
            return (stacks[0][0][:, : piece.num_rows],) if weight.role == "bias" else stacks[0]
        by_index: dict[int, Packed] = {}
        for batch, stack in zip(piece.batches, stacks, strict=True):
            by_index.update(zip(batch.matrices, zip(*map(torch.unbind, stack), strict=True), strict=True))
        matrices = [by_index[index] for index in sorted(by_index)]
        if isinstance(format, MixedEXL3):
            count = piece.slices_per_expert
            return format.stack([matrices[first : first + count] for first in range(0, len(matrices), count)])
        return tuple(map(torch.stack, zip(*matrices, strict=True)))

    def _convert(self, batch: _Batch, arriving: Iterator[Tensor], checks: ValueChecks) -> Packed:
        """Returns a batch's matrices in their layout's format, stacked along a first axis."""
        matrices = list(batch.matrices.values())
        tensors = [next(arriving).view(view.dtype).view(len(matrices), *view.shape) for view in batch.views]
        self._digest.update(repr((list(batch.matrices), [tensor.dtype for tensor in tensors])).encode())
        self.bytes_read += sum(tensor.nbytes for tensor in tensors)
        checks.add(matrices, tensors)
        return batch.layout.convert(*tensors)
