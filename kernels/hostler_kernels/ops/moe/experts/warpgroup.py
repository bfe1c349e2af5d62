# SPDX-License-Identifier: Apache-2.0
"""Quantized experts in a pipeline, on wgmma or on mma. The kernel is `moe_wgmma.cu`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from hostler_kernels.formats.activation_scheme import ActivationScheme
from hostler_kernels.formats.base import Format, Packed
from hostler_kernels.formats.fp8_activations import FP8Activations
from hostler_kernels.formats.integer import Int4, Integers
from hostler_kernels.formats.scaled import MXFP4, NVFP4
from hostler_kernels.formats.scaled_triton import weight_arguments
from hostler_kernels.gemm.activation import activation_bits
from hostler_kernels.gemm.align.expert_lists import ExpertLists, sort_by_expert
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
_FP8_INPUT_BYTES = 128 + 8  # a row's codes and scale in a stage, which leaves the weights' lines aligned
_MIN_RAGGED_OUTPUTS = 1024  # From here on, wide tiles pay even if the last repeats half of its work.
_MAX_SORTED_TOKENS = 64  # Up to this many, the kernel sorts the assignments by itself.


def _has_zero_points(problem: ExpertsProblem) -> bool:
    """They take registers, which the sums of the largest tiles do not leave."""
    return any(isinstance(each, Integers) and not each.groups.compact for each in problem.formats)


def _choose_tile(problem: ExpertsProblem, num_tokens: int) -> WgmmaTile:
    """Small tiles leave an SM room for a second thread block, which decodes while the first one waits."""
    per_expert = num_tokens * problem.top_k / problem.num_experts
    if per_expert <= 8:
        return WgmmaTile(tile_m=16, n_tiles=1, ctas_per_sm=2, is_long=True)
    if per_expert <= 40:
        # Stages of four panels gain more than the second thread block does.
        long = WgmmaTile(tile_m=64, n_tiles=2, ctas_per_sm=1, is_long=True)
        matrices = zip(problem.formats, (problem.hidden_size, problem.intermediate_size), strict=True)
        has_four = all(packed_stage(long, format, k)[0] == 4 for format, k in matrices)
        return long if has_four else WgmmaTile(tile_m=64, n_tiles=1, ctas_per_sm=2)
    if per_expert <= 256 and all(isinstance(each, NVFP4 | MXFP4 | Int4) for each in problem.formats):
        # Decoding outlasts the products of so few rows, and four warpgroups hide it better than two.
        return WgmmaTile(tile_m=112, n_tiles=2, ctas_per_sm=1, consumers=4)
    return WgmmaTile(tile_m=112 if _has_zero_points(problem) else 128, n_tiles=2, ctas_per_sm=1)


def _choose_mma_tile(problem: ExpertsProblem, num_tokens: int) -> WgmmaTile:
    """The first tile of which two stages fit. Two thread blocks leave registers for only 16 assignments."""
    tile_m = _choose_tile(problem, num_tokens).tile_m
    if tile_m == 16:
        small = WgmmaTile(tile_m=16, n_tiles=1, ctas_per_sm=2, wgmma=False)
        tiles = [small._replace(is_long=True), small, small._replace(ctas_per_sm=1)]
    else:
        large = WgmmaTile(tile_m=64, n_tiles=2, ctas_per_sm=1, wgmma=False)
        tiles = [large._replace(tile_m=80)] if tile_m > 64 and not _has_zero_points(problem) else []
        tiles += [large, large._replace(n_tiles=1)]

    def fits(tile: WgmmaTile) -> bool:
        size = max(tile.stage_bytes(*packed_stage(tile, format, k=256)[1:]) for format in problem.formats)
        other_bytes = _sort_bytes(problem) if _sorts_by_itself(problem, tile, num_tokens) else 0
        return tile.stages(problem.device, problem.num_experts, size, other_bytes) >= 2

    return next(filter(fits, tiles), tiles[-1])


def _sort_bytes(problem: ExpertsProblem) -> int:
    return _MAX_SORTED_TOKENS * (4 * problem.top_k + ceil_div(problem.num_experts, 8))


def _sorts_by_itself(problem: ExpertsProblem, tile: WgmmaTile, num_tokens: int) -> bool:
    """Whether `small_sort.cuh` has room for the assignments."""
    return tile.tile_m == 16 and num_tokens <= _MAX_SORTED_TOKENS and problem.top_k <= 16


def _plan(
    problem: ExpertsProblem,
    tile: WgmmaTile,
    format: Format,
    *,
    is_up: bool,
    k: int,
    inputs: int,
    fan_out: int,
    sorts: bool = False,
    scheme: ActivationScheme | None = None,
) -> tuple[Program, tuple[int]]:
    """The kernel pads its `inputs` to `k`. With a `scheme`, they are in FP8."""
    outputs = problem.intermediate_size if is_up else problem.hidden_size
    n = 2 * outputs if is_up else outputs
    if scheme or n >= _MIN_RAGGED_OUTPUTS:  # The kernel lets its last wide tile overlap the one before.
        n += n % 256
    panels, input_bytes, weight_bytes = packed_stage(tile, format, k)
    if scheme:
        input_bytes = _FP8_INPUT_BYTES
    tile_bytes = 128 * tile.n_tiles * weight_bytes * k // (64 * panels)
    return plan_wgmma(
        "ops/moe/experts/moe_wgmma.cu",
        problem.device,
        tile,
        num_experts=problem.num_experts,
        n=n,
        k=k,
        input_bytes=input_bytes,
        weight_bytes=weight_bytes,
        other_bytes=_sort_bytes(problem) if sorts else 0,
        PANELS=panels,
        INPUTS=inputs,
        INPUT_BYTES=input_bytes,
        FP8_INPUTS=scheme is not None,
        BY_GROUP=scheme is not None and scheme.scales == "group",
        SORTED_TOKENS=_MAX_SORTED_TOKENS if sorts else 0,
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


class Projection(NamedTuple):
    """One of the experts' two products."""

    is_up: bool  # gate and up with their activation, or else down
    weight: Packed
    bias: Tensor | None


def project(
    problem: ExpertsProblem,
    tile: WgmmaTile,
    topk_ids: Tensor,
    by_expert: ExpertLists | None,
    inputs: Tensor | FP8Activations,
    projection: Projection,
) -> Tensor:
    """Returns [assignments, outputs]. With no `by_expert`, the kernel sorts the assignments by itself."""
    is_up, weight, bias = projection
    if isinstance(inputs, FP8Activations):
        values, input_scales, scheme = inputs.words, inputs.scales, inputs.scheme
        num_rows, width = inputs.num_rows, inputs.width
    else:
        values, input_scales, scheme = inputs, None, None
        num_rows, width = inputs.shape
    outputs = problem.intermediate_size if is_up else problem.hidden_size
    out = values.new_empty(topk_ids.numel(), outputs, dtype=problem.dtype)
    program, grid = _plan(
        problem,
        tile,
        problem.formats[not is_up],
        is_up=is_up,
        k=max(width, problem.hidden_size) if is_up else width,
        inputs=width,
        fan_out=len(out) // num_rows,
        sorts=by_expert is None,
        scheme=scheme,
    )
    launch_program(
        program,
        grid,
        problem.device,
        values,
        *weight_arguments(weight),
        out,
        *(by_expert or (None, None)),
        len(topk_ids),
        bias,
        topk_ids,
        input_scales,
        len(values),
    )
    return out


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
    pads_by_itself = problem.hidden_padding % 8 == 0 and not problem.format.gathers_inputs
    values = aligned_contiguous(x if pads_by_itself else padded_inputs(problem, x))
    tile = choose(problem, next_power_of_two(num_tokens))
    by_expert = None
    if not _sorts_by_itself(problem, tile, num_tokens):
        by_expert = sort_by_expert(problem.device, topk_ids, problem.num_experts)
    projections = zip((True, False), problem.formats, (gate_up, down), (gate_up_bias, down_bias), strict=True)
    for is_up, format, packed, bias in projections:
        values, weight = in_held_order(problem.device, format, values, packed, topk_ids)
        values = project(problem, tile, topk_ids, by_expert, values, Projection(is_up, weight, bias))
    return sum_assignments(problem, values, topk_weights)


experts_warpgroup = partial(_experts, _choose_tile)
experts_mma = partial(_experts, _choose_mma_tile)
