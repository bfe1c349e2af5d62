# SPDX-License-Identifier: Apache-2.0
"""EXL3 matrices as they are published: alone, or as an expert's slices."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from hostler_api.checkpoints.layouts import SCALAR, Shape
from hostler_api.errors import HostlerError
from hostler_api.models.rank_slices import RankSlices
from hostler_api.models.weight import OUTPUT_AXIS, Weight
from hostler_api.reasons import Reason
from hostler_engine.model_files import read_json
from hostler_engine.weights.files import TensorFiles, TensorType
from hostler_engine.weights.index import corrupt
from hostler_engine.weights.layout import Layout, Matrix, TensorSpec, ValueCheck
from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.exl3 import EXL3, MULTIPLIERS, is_valid_half_bits
from hostler_kernels.formats.weight_layout import Codebook, padded

# A checkpoint names these codebooks by a tensor that holds the multiplier. With none, it is "3inst".
_MARKED: tuple[Codebook, ...] = ("mcg", "mul1")
_FINITE = ValueCheck(Tensor.isfinite, "has a scale that is not a number")


def find_matrix(module: str, shape: Shape, files: TensorFiles) -> Matrix:
    """Returns a module's EXL3 matrix. Its tensors say which codebook and how many bits it has."""
    name = f"{module}.trellis"
    if name not in files.entries:
        raise corrupt(f"The weight files lack the tensor {name}")
    markers = [marker for marker in _MARKED if f"{module}.{marker}" in files.entries]
    if len(markers) > 1:
        raise corrupt(f"The tensor {name} is marked with two codebooks")
    codebook: Codebook = markers[0] if markers else "3inst"
    tile_words = (0, *files.entries[name].type.shape)[-1]
    if tile_words % 8 or not is_valid_half_bits(tile_words // 8, codebook):
        bits = tile_words / 16
        message = f"The tensor {name} has {bits:g} bits for a weight, which {codebook} lacks. Use 1 to 8."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
    layout = layout_for(codebook, tile_words // 8, shape, signs_only=f"{module}.su" in files.entries)
    return Matrix.at(module, layout, shape)


@functools.cache
def layout_for(codebook: Codebook, half_bits: int, shape: Shape, *, signs_only: bool = False) -> Layout:
    """With `signs_only`, it is the older layout, which keeps a bit for each scale's sign."""
    format = EXL3(codebook, half_bits)
    outputs, inputs = shape

    def scales(name: str, axis: int) -> TensorSpec:
        if signs_only:
            return TensorSpec(name, ("I16",), lambda matrix: [(padded(matrix[axis]) // 16,)])
        return TensorSpec(
            f"{name}h", ("F16",), lambda matrix: [(padded(matrix[axis]),), (matrix[axis],)], _FINITE
        )

    def convert(trellis: Tensor, *others: Tensor) -> Packed:
        sides = [_from_signs(each) if signs_only else each for each in others[:2]]
        return trellis, sides[0][..., :inputs], sides[1][..., :outputs]

    def is_marker(marker: Tensor) -> Tensor:
        return marker.view(torch.int32).long() % 2**32 == MULTIPLIERS[codebook]

    specs = [TensorSpec("trellis", ("I16",), lambda matrix: [format.tensors(matrix)[0][0]])]
    specs += scales("su", -1), scales("sv", -2)
    if codebook in _MARKED:
        known = ValueCheck(is_marker, "names an unknown codebook")
        specs.append(TensorSpec(codebook, ("I32", "U32"), lambda _: SCALAR, known))
    return Layout(format, tuple(specs), convert)


def to_published(format: EXL3, packed: Packed) -> dict[str, Tensor]:
    """Returns a packed matrix as a checkpoint's tensors, by their suffixes."""
    trellis, *sides = packed
    suh, svh = (torch.nn.functional.pad(side, (0, padded(len(side)) - len(side))) for side in sides)
    tensors = {"trellis": trellis, "suh": suh, "svh": svh}
    if format.codebook in _MARKED:
        tensors[format.codebook] = torch.tensor(MULTIPLIERS[format.codebook]).int()
    return tensors


def _from_signs(words: Tensor) -> Tensor:
    return (1 - 2 * (words[..., None] >> torch.arange(16, device=words.device) & 1)).flatten(-2).half()


class SlicedExperts:
    """Finds each expert's rank slices, and checks their bits against the tier map."""

    def __init__(self, settings: RankSlices, folder: Path, files: TensorFiles) -> None:
        self._settings = settings
        self._files = files
        self._tiers: dict[str, object] = {}
        if settings.tier_file:
            if not (folder / settings.tier_file).exists():
                raise corrupt(f"The tier map {settings.tier_file} is missing")
            self._tiers = read_json(folder / settings.tier_file, Reason.CORRUPT_WEIGHTS)

    def find(self, weight: Weight) -> list[list[Matrix]]:
        assert weight.split_axis is not None
        stored = weight.stored
        if stored.shape[weight.split_axis] % stored.slices:
            raise corrupt(
                f"The tensor {stored.modules()[0]}.trellis cannot be one of {stored.slices} equal slices"
            )
        shape = weight.shard_shape(stored.slices)[1:]
        layouts: dict[tuple[int, TensorType | None], Layout] = {}

        def find_slice(module: str, bits: int) -> Matrix:
            trellis = self._files.entries.get(f"{module}.trellis")
            if (key := (bits, trellis.type if trellis else None)) not in layouts:
                layouts[key] = self._layout(module, shape, bits)
            matrix = Matrix.at(module, layouts[key], shape)
            if self._settings.rotation_layout == "shared_h_v1":
                side = 1 if weight.split_axis == OUTPUT_AXIS else 2  # These scales face the hidden state.
                stem, _, *rest = matrix.tensor_names[side].rsplit(".", 4)
                matrix.tensor_names[side] = ".".join([stem, "shared_h", *rest])
            return matrix

        return [
            [find_slice(module, bits) for module in stored.modules(expert)]
            for expert, bits in enumerate(self._bits(weight))
        ]

    def _layout(self, module: str, shape: Shape, bits: int) -> Layout:
        layout = find_matrix(module, shape, self._files).layout
        codebook = self._settings.codebook
        if layout.format != EXL3(codebook, 2 * bits):
            source = self._settings.tier_file or "config.json"
            raise corrupt(f"The tensor {module}.trellis is not {codebook} at K{bits}, as {source} says")
        return layout

    def _bits(self, weight: Weight) -> list[int]:
        """Returns the bits (K) that each expert must have."""
        settings = self._settings
        count = weight.shape[0]
        layer = str(weight.layer)
        if settings.experts_per_layer != count:
            raise corrupt(
                f"config.json has {count} experts in a layer, but slices for {settings.experts_per_layer}"
            )
        if settings.bits != "mixed":
            return [settings.bits] * count
        entry = self._tiers.get(layer)
        entry = entry if isinstance(entry, dict) else {}
        bits = entry.get(str(settings.bits_per_expert).partition(":")[2])
        tail = entry.get("tail_tr3")
        if bits is None and isinstance(tail, list) and all(expert in tail for expert in range(count)):
            return [3] * count
        if (
            not isinstance(bits, list)
            or len(bits) != count
            or any(each not in settings.k_values for each in bits)
        ):
            raise corrupt(
                f"{settings.tier_file} must give each of layer {layer}'s {count} experts a K from "
                f"{list(settings.k_values)}, so {weight.stored.modules()[0]}.trellis cannot be checked"
            )
        return [int(each) for each in bits]
