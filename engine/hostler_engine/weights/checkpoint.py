# SPDX-License-Identifier: Apache-2.0
"""A model's weights, from the tensors that a checkpoint has for them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import xxhash

from hostler_api.errors import HostlerError
from hostler_api.models import Decoder
from hostler_api.models.weight import Span, Weight
from hostler_api.reasons import Reason
from hostler_engine.weights.cutting import cut, join, resized
from hostler_engine.weights.exl3_layouts import SlicedExperts, find_matrix
from hostler_engine.weights.files import TensorFiles
from hostler_engine.weights.index import corrupt
from hostler_engine.weights.layout import FLOATS, BadValuesError, Layout, Leaf, Matrix, Shape
from hostler_engine.weights.scaled_layouts import FP8_TABLE, PLAIN, UNUSED_LEAVES, layout_of
from hostler_kernels.formats import EXL3, MixedEXL3, Packed, Plain, Published
from hostler_kernels.formats.trellis import padded

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class Checkpoint:
    """Opening it checks that no tensor is missing, extra or of the wrong shape, before any weight is read."""

    def __init__(self, folder: Path, model: Decoder, checked: slice = slice(None)) -> None:
        self.files = TensorFiles(folder, model.usual_name, checked)
        model = model.as_stored(self.files.dtypes)
        self._digest = xxhash.xxh3_128()
        self.model = replace(model, tied_head=False) if model.tied_head and self._has_own_head() else model
        drafting = {weight.stored.name for weight in model.weights() if weight.name.startswith("draft.")}
        if drafting and drafting.isdisjoint(self.files.dtypes):
            message = "engine.speculation.method is MTP, but the checkpoint has no draft weights. Use NGram."
            raise HostlerError(Reason.INVALID_CONFIG, message)
        slices = model.quantization.slices if model.quantization else None
        self._sliced = SlicedExperts(slices, folder, self.files) if slices else None
        # For each weight and each of its experts, the slices. Most have one expert of one slice.
        self._matrices = {weight.name: self._find(weight) for weight in self.model.weights()}
        self._formats = {weight.name: self._format(weight) for weight in self.model.weights()}
        matrices = [matrix for experts in self._matrices.values() for slices in experts for matrix in slices]
        used = {name for matrix in matrices for name in matrix.names} | {_HEAD}
        for matrix in matrices:
            self._check(matrix)
        for name in self.files.dtypes:
            is_skipped = name.startswith(model.skipped_prefixes) or name.rpartition(".")[2] in UNUSED_LEAVES
            if name not in used and not is_skipped:
                raise corrupt(f"config.json has no place for the tensor {name}, so it does not match")

    def format_of(self, weight: Weight) -> Published:
        return self._formats[weight.name]

    def read(
        self, weight: Weight, place: torch.device, dtype: torch.dtype, spans: Sequence[Span] = ()
    ) -> Packed:
        if not spans or weight.split is None:
            return self._read_span(weight, place, {})
        pieces = [self._read_span(weight, place, {weight.split: span}) for span in spans]
        return join(self.format_of(weight), pieces, weight.shape, weight.split)

    def identity(self) -> str:
        return self._digest.hexdigest()

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def _read_span(self, weight: Weight, place: torch.device, spans: dict[int, Span]) -> Packed:
        format, stored, matrices = self.format_of(weight), weight.stored, self._matrices[weight.name]
        rows = spans.get(weight.row_axis, Span(0, weight.shape[weight.row_axis]))
        if stored.slices and weight.split in spans:  # a share is whole slices
            size, (start, length) = weight.shape[weight.split] // stored.slices, spans.pop(weight.split)
            matrices = [slices[start // size : (start + length) // size] for slices in matrices]
        elif rows.length < stored.shape[weight.row_axis]:
            spans[weight.row_axis] = Span(stored.first_row + rows.start, rows.length)
        experts = [[self._read(matrix, place, spans) for matrix in slices] for slices in matrices]
        if isinstance(format, MixedEXL3):
            return format.stack(experts)
        if stored.by_expert:
            return tuple(map(torch.stack, zip(*(slices[0] for slices in experts), strict=True)))
        return format.narrow(experts[0][0], weight.row_axis, 0, rows.length)  # EXL3 pads its rows

    def _has_own_head(self) -> bool:
        """As in `transformers`, a head that differs from the embedding overrules the config."""
        files = self.files
        if "lm_head.trellis" in files.dtypes or layout_of("lm_head", files.dtypes) is not PLAIN:
            return True
        if not files.dtypes.keys() >= {_HEAD, _EMBEDDING}:
            return False
        comparable = all(files.dtypes[name] in FLOATS for name in (_HEAD, _EMBEDDING))  # else it is refused
        return not (comparable and files.tensor(_HEAD).equal(files.tensor(_EMBEDDING)))

    def _find(self, weight: Weight) -> list[list[Matrix]]:
        if self._sliced and weight.stored.slices:
            return self._sliced.find(weight)
        modules = [weight.stored.modules(expert)[0] for expert in range(weight.stored_count)]
        shape, is_trellis = weight.stored.shape, f"{modules[0]}.trellis" in self.files.dtypes
        if weight.role == "integers":
            layout = Layout(
                Plain(torch.int64), (Leaf("", ("I64", "I32"), lambda _: [shape]),), partial(_integers, weight)
            )
            return [[Matrix(layout, shape, [weight.stored.name])]]
        if weight.held_as == "host-fp8":
            return [[Matrix.at(modules[0], FP8_TABLE, shape)]]
        if weight.role not in ("projection", "output"):
            leaf = Leaf("", FLOATS, lambda own: [own, (padded(own[0]),)] if is_trellis else [own])
            layout = Layout(PLAIN.format, (leaf,), PLAIN.convert)
            return [[Matrix(layout, shape, [weight.stored.name])]]
        if is_trellis and len(shape) == 2:
            return [[find_matrix(module, shape, self.files)] for module in modules]
        layout = layout_of(modules[0], self.files.dtypes)
        return [[Matrix.at(module, layout, shape)] for module in modules]

    def _format(self, weight: Weight) -> Published:
        matrices = [slices[0] for slices in self._matrices[weight.name]]
        first, rates = matrices[0].layout.format, []
        if not (isinstance(first, EXL3) and weight.stored.by_expert):
            return first
        for layout, _, names in matrices:
            if not isinstance(layout.format, EXL3) or layout.format.codebook != first.codebook:
                message = f"The tensor {names[0]} differs in codebook from expert 0's. Use another model."
                raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
            rates.append(layout.format.rate)
        sliced = (
            (weight.split, matrices[0].shape[weight.split]) if weight.stored.slices and weight.split else None
        )
        return MixedEXL3.of(first.codebook, rates, sliced)

    def _check(self, matrix: Matrix) -> None:
        for name, leaf in zip(matrix.names, matrix.layout.leaves, strict=True):
            if name not in self.files.dtypes:
                raise corrupt(f"The weight files lack the tensor {name}")
            dtype, shape, shapes = self.files.dtypes[name], self.files.shapes[name], leaf.shapes(matrix.shape)
            if dtype not in leaf.dtypes:
                message = (
                    f"The tensor {name} is stored as {dtype}. Use a checkpoint with {', '.join(leaf.dtypes)}."
                )
                raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
            if shape not in shapes:
                implied = list(shapes[0])
                raise corrupt(
                    f"The tensor {name} has the shape {list(shape)}, but config.json implies {implied}"
                )

    def _read(self, matrix: Matrix, place: torch.device, spans: dict[int, Span]) -> Packed:
        """The files are mapped, so only the pages that hold the spans are read."""
        tensors = [
            _cut(self.files.tensor(name), leaf, matrix.shape, spans)
            for name, leaf in zip(matrix.names, matrix.layout.leaves, strict=True)
        ]
        for name, tensor in zip(matrix.names, tensors, strict=True):
            self._digest.update(f"{name} {tensor.dtype}".encode())
            self._digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        try:
            return matrix.layout.convert(*(tensor.to(place) for tensor in tensors))
        except BadValuesError as error:
            raise corrupt(f"The tensor {matrix.names[error.place]} {error.fault}") from None


def _cut(tensor: torch.Tensor, leaf: Leaf, shape: Shape, spans: dict[int, Span]) -> torch.Tensor:
    for axis, span in spans.items():
        tensor = cut(tensor, lambda matrix: leaf.shapes(matrix)[0], shape, axis, span)
        shape = resized(shape, axis, span.length)
    return tensor.contiguous()


def _integers(weight: Weight, values: torch.Tensor) -> Packed:
    """They become addresses, so none is taken on trust."""
    if weight.equals and tuple(values.tolist()) != weight.equals:
        raise BadValuesError(0, "differs from what config.json implies")
    if limit := weight.distinct_below:
        ordered = values.sort().values
        if ordered.min() < 0 or ordered.max() >= limit or (ordered.diff() == 0).any():
            raise BadValuesError(0, f"must have distinct numbers below {limit} in each row")
    return (values,)
