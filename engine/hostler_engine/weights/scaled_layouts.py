# SPDX-License-Identifier: Apache-2.0
"""Plain, FP8 and FP4 matrices as they are published."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hostler_engine.weights.layout import FLOATS, SCALAR, BadValuesError, Layout, Leaf
from hostler_kernels.formats import FP8, MXFP4, NVFP4, Packed, Plain, RowFP8
from hostler_kernels.formats.layout import Field
from hostler_kernels.formats.scaled import (
    LARGEST_FP4_SCALE,
    LARGEST_FP8_SCALE,
    decode_e4m3,
    decode_ue8m0,
    regroup,
)

# Scales for activations and the KV cache, which weight-only kernels do not use, and a rotary buffer.
UNUSED_LEAVES = ("input_scale", "input_global_scale", "k_scale", "v_scale", "inv_freq")


def _leaf(name: str, dtypes: tuple[str, ...], block: tuple[int, int] | None) -> Leaf:
    """An entry stands for `block` weights, or with no block, for all."""
    return Leaf(name, dtypes, lambda matrix: [Field(torch.uint8, *block).shape(matrix)] if block else SCALAR)


def _bounded(scales: Tensor, place: int, limit: float) -> Tensor:
    if not ((scales >= 0) & (scales <= limit)).all():
        raise BadValuesError(place, f"has a scale that is not a number from 0 to {limit:g}")
    return scales


def _numbers(weight: Tensor) -> Tensor:
    if (weight.view(torch.uint8) & 0x7F == 0x7F).any():
        raise BadValuesError(0, "holds NaN")
    return weight


def _fp8(weight: Tensor, scales: Tensor) -> Packed:
    codes = _numbers(weight).view(torch.uint8)
    scales = decode_ue8m0(scales) if scales.dtype.itemsize == 1 else scales.float()
    return regroup(codes, 8), _bounded(scales, 1, LARGEST_FP8_SCALE)


def _nvfp4(codes: Tensor, scales: Tensor, factor: Tensor) -> Packed:
    _bounded(decode_e4m3(scales), 1, LARGEST_FP4_SCALE)
    factors = _bounded(factor.float().reshape(()), 2, torch.finfo(torch.float32).max).expand(
        *codes.shape[:-1], 1
    )
    return regroup(codes, 4), scales.view(torch.uint8) & 0x7F, factors  # kernels expect no sign, even on 0


def _mxfp4(codes: Tensor, scales: Tensor) -> Packed:
    _bounded(decode_ue8m0(scales), 1, LARGEST_FP4_SCALE)
    return regroup(codes.view(torch.uint8), 4), scales.view(torch.uint8)


_E4M3, _UE8M0 = ("F8_E4M3",), ("U8", "F8_E8M0")
_FP8_CODES, _GROUP_SCALES = _leaf("weight", _E4M3, (1, 1)), _leaf("weight_scale", _E4M3, (1, 16))
_FP4_CODES, _PACKED_CODES = (_leaf(name, ("U8", "I8"), (1, 2)) for name in ("weight", "weight_packed"))
PLAIN = Layout(Plain(torch.float32), (_leaf("weight", FLOATS, (1, 1)),), lambda weight: (weight,))
FP8_TABLE = Layout(PLAIN.format, (_FP8_CODES,), lambda weight: (_numbers(weight),))
ROW_SCALED = Layout(
    RowFP8(),
    (_FP8_CODES, Leaf("weight_scale", FLOATS, lambda matrix: [(*matrix[:-1], 1), *SCALAR])),
    lambda codes, scales: _fp8(codes, scales.expand(*codes.shape[:-1], 1)),
)
_QUANTIZED = (
    Layout(FP8(), (_FP8_CODES, _leaf("weight_scale_inv", FLOATS + _UE8M0, (128, 128))), _fp8),
    Layout(FP8(), (_FP8_CODES, _leaf("scale", FLOATS + _UE8M0, (128, 128))), _fp8),
    ROW_SCALED,
    Layout(NVFP4(), (_FP4_CODES, _GROUP_SCALES, _leaf("weight_scale_2", FLOATS, None)), _nvfp4),
    Layout(
        NVFP4(),
        (_PACKED_CODES, _GROUP_SCALES, _leaf("weight_global_scale", FLOATS, None)),
        lambda codes, scales, divisor: _nvfp4(codes, scales, 1 / divisor.float()),
    ),
    Layout(MXFP4(), (_PACKED_CODES, _leaf("weight_scale", _UE8M0, (1, 32))), _mxfp4),
    Layout(MXFP4(), (_FP4_CODES, _leaf("scale", _UE8M0, (1, 32))), _mxfp4),
)


def layout_of(module: str, dtypes: Mapping[str, str]) -> Layout:
    """Of the layouts whose codes are there, the most complete, so that a lost scale is reported as such."""

    def has(leaf: Leaf) -> bool:
        return dtypes.get(f"{module}.{leaf.name}") in leaf.dtypes

    candidates = [layout for layout in _QUANTIZED if has(layout.leaves[0])]
    return max(candidates, key=lambda layout: sum(map(has, layout.leaves)), default=PLAIN)
