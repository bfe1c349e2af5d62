# SPDX-License-Identifier: Apache-2.0
"""The tensors in which plain, FP8 and FP4 matrices are published."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from hostler_kernels.runtime.rounding import ceil_div

Shape = tuple[int, ...]

FLOATS = ("BF16", "F16", "F32")
SCALAR: list[Shape] = [(), (1,)]


class Header(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...


TensorOf = Callable[[str], Header | None]


class LayoutTensor(NamedTuple):
    """The tensor `<module>.<suffix>`."""

    suffix: str
    dtypes: tuple[str, ...]
    group: tuple[int, int] | Literal["row", "matrix"]
    """The weights that one entry stands for."""
    entry: Shape = ()  # The axes of one entry, if it is more than a number.
    keeps_block_axes: bool = False  # An axis of 1 follows each of the last two.

    def shapes(self, matrix: Shape) -> list[Shape]:
        """Returns the shapes that it may have, with the most common first."""
        if isinstance(self.group, str):
            return [(*matrix[:-1], 1), matrix[:-1], *SCALAR] if self.group == "row" else SCALAR
        if len(matrix) == 1:
            return [matrix]
        rows, columns = self.group
        down = ceil_div(matrix[-2], rows)
        across = ceil_div(matrix[-1], columns)
        axes = (down, 1, across, 1) if self.keeps_block_axes else (down, across)
        return [(*matrix[:-2], *axes, *self.entry)]


StoredLayout = tuple[LayoutTensor, ...]
"""The tensors of one matrix. The codes come first."""

_UE8M0 = ("U8", "F8_E8M0")
_FP8_CODES = LayoutTensor("weight", ("F8_E4M3",), (1, 1))
_FP4_CODES = LayoutTensor("weight", ("U8", "I8"), (1, 2))
_PACKED_CODES = _FP4_CODES._replace(suffix="weight_packed")
_GROUP_SCALES = LayoutTensor("weight_scale", ("F8_E4M3",), (1, 16))

PLAIN = (LayoutTensor("weight", FLOATS, (1, 1)),)
FP8_TABLE = (_FP8_CODES,)
# Whatever its name, an FP8 scale multiplies. A name's usual layout comes first, for when a shape fits none.
FP8_ROWS = (_FP8_CODES, LayoutTensor("weight_scale", FLOATS, "row"))
_SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale")
FP8_BY_BLOCK = (
    *((_FP8_CODES, LayoutTensor(name, FLOATS + _UE8M0, (128, 128))) for name in _SCALE_NAMES),
    (_FP8_CODES, LayoutTensor("weight_scale", FLOATS, (128, 128), keeps_block_axes=True)),
)
FP8_BY_ROW = tuple((_FP8_CODES, LayoutTensor(name, FLOATS, "row")) for name in _SCALE_NAMES)
MXFP8 = tuple((_FP8_CODES, LayoutTensor(name, _UE8M0, (1, 32))) for name in _SCALE_NAMES)
NVFP4_MODELOPT = (_FP4_CODES, _GROUP_SCALES, LayoutTensor("weight_scale_2", FLOATS, "matrix"))
NVFP4_PACKED = (_PACKED_CODES, _GROUP_SCALES, LayoutTensor("weight_global_scale", FLOATS, "matrix"))
MXFP4_PACKED = (_PACKED_CODES, LayoutTensor("weight_scale", _UE8M0, (1, 32)))
MXFP4_DEEPSEEK = (_FP4_CODES, LayoutTensor("scale", _UE8M0, (1, 32)))
MXFP4_MODELOPT = (_FP4_CODES, MXFP4_PACKED[1])
MXFP4_BLOCKS = (
    LayoutTensor("blocks", ("U8",), (1, 32), entry=(16,)),
    LayoutTensor("scales", _UE8M0, (1, 32)),
)
_QUANTIZED: tuple[StoredLayout, ...] = (
    FP8_BY_BLOCK[0],
    FP8_ROWS,
    *FP8_BY_BLOCK,
    *FP8_BY_ROW,
    *MXFP8,
    NVFP4_MODELOPT,
    NVFP4_PACKED,
    MXFP4_PACKED,
    MXFP4_DEEPSEEK,
    MXFP4_MODELOPT,
    MXFP4_BLOCKS,
)


def transposed(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def stored_layout(module: str, matrix: Shape, tensor_of: TensorOf) -> StoredLayout:
    """Returns the most complete layout whose codes are there, so that a lost scale is reported as such."""

    def likeness(tensor: LayoutTensor) -> int:
        """Returns 1 for a tensor of the right type, and 2 if it has the right shape too."""
        found = tensor_of(f"{module}.{tensor.suffix}")
        return 1 + (found.shape in tensor.shapes(matrix)) if found and found.dtype in tensor.dtypes else 0

    candidates = [layout for layout in _QUANTIZED if likeness(layout[0])]
    return max(candidates, key=lambda layout: sum(map(likeness, layout)), default=PLAIN)
