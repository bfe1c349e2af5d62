# SPDX-License-Identifier: Apache-2.0
"""From 9 to 2,048 tokens times quantized weights, in a pipeline on wgmma.

The kernel is `linear_wgmma.cu`. A second one, in Triton, adds the parts of the tiles that it splits, in a
fixed order.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.scaled_triton import weight_arguments
from hostler_kernels.gemm.gemv.plan import format_type
from hostler_kernels.gemm.wgmma.packed_weights import packed_stage
from hostler_kernels.gemm.wgmma.plan import WgmmaTile
from hostler_kernels.ops.linear.act_order import in_held_order
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program, aligned_contiguous
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_MAX_TILE_M = 128
_MEDIUM_WEIGHTS = 2**24
_LARGE_WEIGHTS = 2**26
_WIDE_ROWS = 512
_EARLY_BYTES = 64 * 1024  # that an SM loads before the previous kernel has ended
_SPLIT_COST = 2**17  # The second kernel takes as long as an SM does for this many weights.
_SUM_BLOCK = 512


class _Plan(NamedTuple):
    program: Program
    lines: int  # outputs in a tile
    row_tiles: int  # that divide the tokens
    steps: int  # in a tile
    span: int  # steps of one thread block


def _choose_span(tiles: int, steps: int, blocks: int, step_weights: int) -> int:
    """Shares the steps evenly, unless whole tiles or equal parts of them are nearly as even."""
    even = ceil_div(tiles * steps, blocks)
    whole = ceil_div(even, steps) * steps
    if (whole - even) * step_weights <= _SPLIT_COST:
        return whole
    # A span that lies within one tile leaves one part, and not two.
    return next((span for span in range(even, even + even // 8 + 1) if steps % span == 0), even)


def _choose_tile(problem: LinearProblem, rows: int) -> WgmmaTile:
    """Wide tiles and long stages leave fewer steps to share out, so only larger matrices gain by them."""
    weights = problem.out_features * problem.in_features
    is_large = weights >= _LARGE_WEIGHTS
    is_wide = is_large and rows >= _WIDE_ROWS and problem.out_features % (256 * problem.groups) == 0
    return WgmmaTile(
        tile_m=min(rows, _MAX_TILE_M),
        n_tiles=2 if is_wide else 1,
        ctas_per_sm=2 if rows <= (16 if is_large else 32) else 1,
        is_long=rows <= (64 if weights >= _MEDIUM_WEIGHTS else 16),
    )


@functools.cache
def _plan(problem: LinearProblem, rows: int) -> _Plan:
    """`rows` is a power of two."""
    tile = _choose_tile(problem, rows)
    lines = 128 * tile.n_tiles
    row_tiles = ceil_div(rows, tile.tile_m)
    panels, input_bytes, weight_bytes = packed_stage(tile, problem.format, problem.in_features)
    stage_bytes = tile.stage_bytes(input_bytes, weight_bytes)
    stages = tile.stages(problem.device, 0, stage_bytes)
    tiles = problem.out_features // lines
    steps = problem.in_features // (64 * panels)
    blocks = max(1, tile.ctas_per_sm * problem.device.real.num_sms // row_tiles)
    span = _choose_span(tiles, steps, blocks, tile.ctas_per_sm * 128 * 64 * panels)
    program = Program.pipelined(
        "ops/linear/linear_wgmma.cu",
        stages=stages,
        stage_bytes=stage_bytes,
        Format=format_type(problem.format, problem.in_features),
        Value=problem.dtype,
        Output=problem.out_dtype,
        K=problem.in_features,
        OUTPUTS=problem.out_features,
        GROUPS=problem.groups,
        ROW_TILES=row_tiles,
        TILE_M=tile.tile_m,
        N_TILES=tile.n_tiles,
        CTAS_PER_SM=tile.ctas_per_sm,
        PANELS=panels,
        INPUT_BYTES=input_bytes,
        SPAN=span,
        EARLY_STAGES=min(stages, round(_EARLY_BYTES / (tile.ctas_per_sm * lines * weight_bytes))),
    )
    return _Plan(program, lines, row_tiles, steps, span)


@kernel("num_tokens")
def _add_parts(
    partials: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.constexpr,
    LINES: tl.constexpr,
    STEPS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK sums of one tile, unless a single thread block has stored that tile's result."""
    # Where spans are longer than tiles, only those in which a span ends can have parts.
    tile = (tl.program_id(0) + 1) * SPAN // STEPS if SPAN > STEPS else tl.program_id(0)
    first = tile * STEPS // SPAN
    last = (tile * STEPS + STEPS - 1) // SPAN
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = tile * LINES + places % LINES
    mask = (places < num_tokens * LINES) & (first < last)
    total = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + columns)
    pdl_wait(PDL)
    for part in tl.static_range((STEPS + SPAN - 2) // SPAN + 1):
        block = first + part
        start = (2 * block + (block * SPAN < tile * STEPS)) * num_tokens * LINES
        total += tl.load(partials + start + places, mask & (block <= last), 0)
    tl.store(out + places // LINES * N + columns, total, mask)


def linear_warpgroup(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    problem, x, weight = in_held_order(problem, x, weight)
    num_tokens = len(x)
    program, lines, row_tiles, steps, span = _plan(problem, next_power_of_two(num_tokens))
    tiles = problem.out_features // lines
    blocks = ceil_div(tiles * steps, span)
    out = x.new_empty(num_tokens, problem.out_features, dtype=problem.out_dtype)
    has_parts = blocks > 1 and span % steps
    partials = x.new_empty(blocks, 2, num_tokens, lines, dtype=torch.float32) if has_parts else None
    launch_program(
        program,
        (blocks, row_tiles),
        problem.device,
        aligned_contiguous(x),
        *weight_arguments(weight),
        bias,
        out,
        partials,
        num_tokens,
    )
    if partials is not None:
        launch(
            _add_parts,
            (blocks - 1 if span > steps else tiles, ceil_div(num_tokens * lines, _SUM_BLOCK)),
            problem.device,
            partials,
            bias,
            out,
            num_tokens,
            N=problem.out_features,
            LINES=lines,
            STEPS=steps,
            SPAN=span,
            BLOCK=_SUM_BLOCK,
        )
    return out
