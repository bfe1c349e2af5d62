# SPDX-License-Identifier: Apache-2.0
"""Sizes the stages of `packed_weights.cuh`."""

from hostler_kernels.formats.base import Format
from hostler_kernels.formats.integer import Integers
from hostler_kernels.formats.scaled import FP8, RowFP8
from hostler_kernels.gemm.wgmma.plan import WgmmaTile
from hostler_kernels.runtime.rounding import ceil_div

# For each format: the panels of 64 inputs that give a row 128 bytes of codes, and a panel's bytes of scales.
_PANELS = {"fp8": (2, 2), "fp8-rows": (2, 2), "mxfp8": (2, 2), "nvfp4": (4, 4), "mxfp4": (4, 2)}
_MAX_LINE_SCALES = 16  # bytes, which one cp.async copies


def _panels(format: Format) -> tuple[int, int, int]:
    """Returns the most panels in a stage, and a panel's bytes of codes and of scales for each row."""
    if not isinstance(format, Integers):
        max_panels, scale_bytes = _PANELS[format.name]
        return max_panels, 128 // max_panels, scale_bytes
    scale_bytes = ceil_div(64 * format.groups.scale_bytes, min(format.groups.size or 128, 128))
    return min(16 // format.bits, _MAX_LINE_SCALES // scale_bytes), 8 * format.bits, scale_bytes


def packed_stage(tile: WgmmaTile, format: Format, k: int) -> tuple[int, int, int]:
    """Returns a stage's panels, and its bytes for each row of inputs and for each row of weights."""
    max_panels, code_bytes, scale_bytes = _panels(format)
    if not tile.wgmma and tile.tile_m > 16 and isinstance(format, FP8 | RowFP8):
        return 1, 128, code_bytes + 4  # A float32 scale serves this panel and the next.
    panels = max_panels if tile.is_long and k % (64 * max_panels) == 0 else min(max_panels, 2)
    return panels, 128 * panels, (code_bytes + scale_bytes) * panels
