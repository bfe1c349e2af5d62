# SPDX-License-Identifier: Apache-2.0
"""From 17 to 128 tokens times quantized weights, in a pipeline on wgmma.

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

_LINES = 128  # outputs in a tile
_CTAS_PER_SM = {32: 2, 64: 1, 128: 1}  # by the tokens in a tile
_EARLY_BYTES = 64 * 1024  # that an SM loads before the previous kernel has ended
_SPLIT_COST = 2**17  # The second kernel takes as long as an SM does for this many weights.
_SUM_BLOCK = 512


class _Plan(NamedTuple):
    program: Program
    tiles: int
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


@functools.cache
def _plan(problem: LinearProblem, tile_m: int) -> _Plan:
    tile = WgmmaTile(tile_m, n_tiles=1, ctas_per_sm=_CTAS_PER_SM[tile_m])
    panels, input_bytes, weight_bytes = packed_stage(tile, problem.format, problem.in_features)
    stage_bytes = tile.stage_bytes(input_bytes, weight_bytes)
    stages = tile.stages(problem.device, 0, stage_bytes)
    tiles = problem.out_features // _LINES
    steps = problem.in_features // (64 * panels)
    blocks = tile.ctas_per_sm * problem.device.real.num_sms
    span = _choose_span(tiles, steps, blocks, tile.ctas_per_sm * _LINES * 64 * panels)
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
        TILE_M=tile_m,
        N_TILES=tile.n_tiles,
        CTAS_PER_SM=tile.ctas_per_sm,
        PANELS=panels,
        SPAN=span,
        EARLY_STAGES=min(stages, round(_EARLY_BYTES / (tile.ctas_per_sm * _LINES * weight_bytes))),
    )
    return _Plan(program, tiles, steps, span)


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
    tile = tl.program_id(0)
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
        start = (first + part + tile) * num_tokens * LINES
        total += tl.load(partials + start + places, mask & (first + part <= last), 0)
    tl.store(out + places // LINES * N + columns, total, mask)


def linear_warpgroup(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    problem, x, weight = in_held_order(problem, x, weight)
    num_tokens = len(x)
    program, tiles, steps, span = _plan(problem, next_power_of_two(num_tokens))
    blocks = ceil_div(tiles * steps, span)
    out = x.new_empty(num_tokens, problem.out_features, dtype=problem.out_dtype)
    partials = x.new_empty(blocks + tiles, num_tokens, _LINES, dtype=torch.float32) if span % steps else None
    launch_program(
        program,
        (blocks,),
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
            (tiles, ceil_div(num_tokens * _LINES, _SUM_BLOCK)),
            problem.device,
            partials,
            bias,
            out,
            num_tokens,
            N=problem.out_features,
            LINES=_LINES,
            STEPS=steps,
            SPAN=span,
            BLOCK=_SUM_BLOCK,
        )
    return out
