# SPDX-License-Identifier: Apache-2.0
"""The tensors in which a device holds a quantized matrix of [outputs, inputs], with any experts before those.

It imports no torch, so that the API sizes a model by the same shapes that the loader allocates.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from hostler_kernels.formats.groups import MIN_GROUP_SIZE, Groups
from hostler_kernels.runtime.rounding import ceil_div

Codebook = Literal["3inst", "mcg", "mul1"]  # of EXL3
HADAMARD_SIZE = 128
_ITEMSIZES = {"uint8": 1, "int16": 2, "float16": 2, "int32": 4, "float32": 4}

# A matrix can be split, or joined to another, at multiples of these numbers of outputs and inputs.
SPLIT_GRANULARITY = {
    "fp8": (128, 128),
    "fp8-rows": (1, 32),
    "mxfp8": (1, 32),
    "nvfp4": (1, 32),
    "mxfp4": (1, 32),
    "int": (8, MIN_GROUP_SIZE),  # A checkpoint packs the zero points of up to eight outputs into a word.
    "exl3": (HADAMARD_SIZE, HADAMARD_SIZE),
}


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # torch's name for it


class Field(NamedTuple):
    """One tensor of a format. An entry has `rows` by `columns` weights, or with no `columns` whole rows."""

    dtype: str
    rows: int
    columns: int | None

    def shape(self, matrix: tuple[int, ...]) -> tuple[int, ...]:
        if len(matrix) == 1:
            return matrix
        *leading, outputs, inputs = matrix
        return (*leading, ceil_div(outputs, self.rows), ceil_div(inputs, self.columns or inputs))


_FP8_CODES = Field("int16", 1, 2)
_FP4_CODES = Field("int16", 1, 4)
_ROW_SCALES = Field("float32", 1, None)
_UE8M0_SCALES = Field("uint8", 1, 32)
SCALED_FIELDS = {  # scaled.py says what they mean
    "fp8": (_FP8_CODES, Field("float32", 128, 128)),
    "fp8-rows": (_FP8_CODES, _ROW_SCALES),
    "mxfp8": (_FP8_CODES, _UE8M0_SCALES),
    "nvfp4": (_FP4_CODES, Field("uint8", 1, 16), _ROW_SCALES),
    "mxfp4": (_FP4_CODES, _UE8M0_SCALES),
}
# A device holds a float32 for each row of these, even if the checkpoint has one for the matrix.
ROW_SCALED = tuple(name for name, fields in SCALED_FIELDS.items() if _ROW_SCALES in fields)


def total_bytes(tensors: Iterable[TensorLayout]) -> int:
    return sum(math.prod(shape) * _ITEMSIZES[dtype] for shape, dtype in tensors)


def mean_bits(fields: Iterable[Field]) -> float:
    """The bits for one weight of a large matrix, in which the scales of whole rows count for nothing."""
    return sum(8 * _ITEMSIZES[dtype] / (rows * columns) for dtype, rows, columns in fields if columns)


def tiled_tensors(fields: Iterable[Field], shape: tuple[int, ...]) -> list[TensorLayout]:
    return [TensorLayout(field.shape(shape), field.dtype) for field in fields]


def integer_tensors(bits: int, groups: Groups, shape: tuple[int, ...]) -> list[TensorLayout]:
    """The codes, the scales and, with act-order, the order of the columns, as integer.py describes them."""
    *leading, outputs, inputs = shape
    columns = inputs + groups.padding
    codes = TensorLayout((*leading, outputs, columns * bits // 16), "int16")
    scales = TensorLayout((*leading, outputs, groups.count(inputs)), f"int{8 * groups.scale_bytes}")
    order = TensorLayout((*leading, columns), "int32")
    return [codes, scales, order] if groups.act_order else [codes, scales]


def padded(size: int) -> int:
    """Rounds a size up to whole Hadamard transforms."""
    return ceil_div(size, HADAMARD_SIZE) * HADAMARD_SIZE


def exl3_tensors(half_bits: int, outputs: int, inputs: int) -> list[TensorLayout]:
    """The trellis, the input scales and the output scales of one matrix, as exl3.py describes them."""
    trellis = TensorLayout((padded(inputs) // 16, padded(outputs) // 16, 8 * half_bits), "int16")
    return [trellis, TensorLayout((inputs,), "float16"), TensorLayout((outputs,), "float16")]
