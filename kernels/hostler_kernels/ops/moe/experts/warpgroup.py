# SPDX-License-Identifier: Apache-2.0
"""Quantized experts in a pipeline, on wgmma or on mma. The kernel is `moe_wgmma.cu`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from hostler_kernels.formats.base import Format, Packed
from hostler_kernels.formats.integer import Integers
from hostler_kernels.formats.scaled_triton import weight_arguments
from hostler_kernels.gemm.activation import activation_bits
from hostler_kernels.gemm.align.expert_lists import sort_by_expert
from hostler_kernels.gemm.gemv.plan import format_type
from hostler_kernels.gemm.wgmma.packed_weights import packed_stage
from hostler_kernels.gemm.wgmma.plan import WgmmaTile, plan_wgmma
from hostler_kernels.ops.moe.experts.act_order import in_held_order
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem, padded_inputs
from hostler_kernels.ops.moe.experts.tile_gemm import sum_assignments
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program, aligned_contiguous
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_EARLY_BYTES = 2**17  # of the down projection's weights, that an SM asks for while the up projection ends
_MAX_SORTED_TOKENS = 64  # Up to this many, the kernel sorts the assignments by itself.


def _choose_tile(problem: ExpertsProblem, num_tokens: int) -> WgmmaTile:
    """Small tiles leave an SM room for a second thread block, which decodes while the first one waits."""
    per_expert = num_tokens * problem.top_k / problem.num_experts
    if per_expert <= 8:
        return WgmmaTile(tile_m=16, n_tiles=1, ctas_per_sm=2)
    if per_expert <= 40:
        return WgmmaTile(tile_m=64, n_tiles=1, ctas_per_sm=2)
    # Zero points take registers, which the sums of 128 assignments do not leave.
    has_zero_points = any(isinstance(each, Integers) and not each.groups.compact for each in problem.formats)
    return WgmmaTile(tile_m=112 if has_zero_points else 128, n_tiles=2, ctas_per_sm=1)


def _choose_mma_tile(problem: ExpertsProblem, num_tokens: int) -> WgmmaTile:
    """Two stages of the tile must fit. Two thread blocks leave registers for only 16 assignments."""
    largest = _choose_tile(problem, num_tokens)._replace(wgmma=False)
    if largest.tile_m > 16:
        largest = WgmmaTile(tile_m=64, n_tiles=2, ctas_per_sm=1, wgmma=False)

    def fits(tile: WgmmaTile) -> bool:
        sizes = (tile.stage_bytes(*packed_stage(tile, format, k=128)[1:]) for format in problem.formats)
        return tile.stages(problem.device, problem.num_experts, max(sizes)) >= 2

    alone = largest._replace(ctas_per_sm=1)
    return next(filter(fits, (largest, alone)), alone._replace(n_tiles=1))


def _sorted_tokens(problem: ExpertsProblem, tile: WgmmaTile, num_tokens: int) -> int:
    """Returns the tokens that `small_sort.cuh` has room for, or 0 where a kernel of its own sorts."""
    is_small = tile.wgmma and tile.tile_m == 16 and num_tokens <= _MAX_SORTED_TOKENS and problem.top_k <= 16
    return _MAX_SORTED_TOKENS if is_small else 0


def _plan(
    problem: ExpertsProblem,
    tile: WgmmaTile,
    format: Format,
    *,
    is_up: bool,
    k: int,
    fan_out: int,
    sorted_tokens: int = 0,
) -> tuple[Program, tuple[int]]:
    outputs = problem.intermediate_size if is_up else problem.hidden_size
    panels, input_bytes, weight_bytes = packed_stage(tile, format, k)
    tile_bytes = 128 * tile.n_tiles * weight_bytes * k // (64 * panels)
    sort_bytes = sorted_tokens * (4 * problem.top_k + ceil_div(problem.num_experts, 8))
    return plan_wgmma(
        "ops/moe/experts/moe_wgmma.cu",
        problem.device,
        tile,
        num_experts=problem.num_experts,
        n=2 * outputs if is_up else outputs,
        k=k,
        input_bytes=input_bytes,
        weight_bytes=weight_bytes,
        other_bytes=sort_bytes,
        PANELS=panels,
        SORTED_TOKENS=sorted_tokens,
        CHOICES=problem.top_k,
        Format=format_type(format, k),
        Value=problem.dtype,
        UP=is_up,
        EARLY_TILES=0 if is_up or tile.ctas_per_sm == 1 else min(4, _EARLY_BYTES // (2 * tile_bytes)),
        OUTPUTS=outputs,
        TOP_K=fan_out,
        HAS_BIAS=problem.has_gate_up_bias if is_up else problem.has_down_bias,
        **activation_bits(problem.activation),
    )


def _experts(
    choose: Callable[[ExpertsProblem, int], WgmmaTile],
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    num_tokens = x.shape[0]
    inputs = aligned_contiguous(padded_inputs(problem, x))
    tile = choose(problem, next_power_of_two(num_tokens))
    sorted_tokens = _sorted_tokens(problem, tile, num_tokens)
    by_expert = (
        (None, None) if sorted_tokens else sort_by_expert(problem.device, topk_ids, problem.num_experts)
    )
    projections = zip((True, False), problem.formats, (gate_up, down), (gate_up_bias, down_bias), strict=True)
    for is_up, format, packed, bias in projections:
        inputs, weight = in_held_order(problem.device, format, inputs, packed, topk_ids)
        out = x.new_empty(topk_ids.numel(), problem.intermediate_size if is_up else problem.hidden_size)
        program, grid = _plan(
            problem,
            tile,
            format,
            is_up=is_up,
            k=inputs.shape[1],
            fan_out=len(out) // len(inputs),
            sorted_tokens=sorted_tokens,
        )
        launch_program(
            program,
            grid,
            problem.device,
            inputs,
            *weight_arguments(weight),
            out,
            *by_expert,
            num_tokens,
            bias,
            topk_ids,
        )
        inputs = out
    return sum_assignments(problem, out, topk_weights)


experts_warpgroup = partial(_experts, _choose_tile)
experts_mma = partial(_experts, _choose_mma_tile)
