# SPDX-License-Identifier: Apache-2.0
"""The stages on the GEMV's skeleton. The kernels and their prologues are in `gemm/gemv`."""

import functools
from dataclasses import replace

from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.scaled_triton import weight_arguments
from hostler_kernels.gemm.activation import activation_bits
from hostler_kernels.gemm.gemv.plan import gemv_program
from hostler_kernels.ops.linear.gemv import launch_linear
from hostler_kernels.ops.moe.experts.gemv import Scores, launch_experts
from hostler_kernels.ops.stages.plan import stage_tile
from hostler_kernels.ops.stages.reference import (
    GatedProblem,
    NormTensors,
    RotaryProblem,
    RoutedExpertsProblem,
    StageProblem,
)
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Argument, Constant, Program, aligned_contiguous, float_bits
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_PREFETCHED_BYTES = 4 << 20  # of the weights that follow attention


@functools.cache
def _plan(source: str, problem: StageProblem, num_tokens: int, **constants: Constant) -> tuple[Program, int]:
    """Returns the program, and the number of its thread blocks."""
    linear, norm = problem.linear, problem.norm
    tile = stage_tile(problem, next_power_of_two(num_tokens))
    assert tile, "the route's row limit is too high"
    program = gemv_program(
        source,
        linear,
        linear.format,
        tile,
        linear.in_features,
        HAS_BIAS=linear.has_bias,
        NORMS=norm is not None,
        SCALE_BITS=float_bits(norm.scale) if norm else 0,
        EPSILON_BITS=float_bits(norm.add_norm.epsilon) if norm else 0,
        OFFSET_BITS=float_bits(norm.add_norm.offset) if norm else 0,
        **constants,
    )
    if isinstance(problem, RotaryProblem) and problem.rope.norm_epsilon is not None:
        program = replace(program, cluster=problem.rope.head_dim // tile.rows)
    return program, ceil_div(linear.out_features, tile.rows)


def _operands(x: Tensor, norm: NormTensors | None, weight: Packed, bias: Tensor | None) -> list[Argument]:
    """The arguments that every one of these kernels starts with."""
    of_norm = (aligned_contiguous(norm.residual), norm.weight, norm.summed) if norm else (None, None, None)
    return [aligned_contiguous(x), *of_norm, *weight_arguments(weight), bias, len(x)]


def linear_into_gemv(
    problem: StageProblem, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor
) -> None:
    launch_linear(problem.linear, x, weight, bias, out)


def norm_linear_gemv(
    problem: StageProblem, x: Tensor, norm: NormTensors | None, weight: Packed, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    linear = problem.linear
    program, num_ctas = _plan(
        "gemm/gemv/gemv_norm_linear.cu", problem, len(x), Output=linear.out_dtype, OUTPUTS=linear.out_features
    )
    out = x.new_empty(len(x), linear.out_features, dtype=linear.out_dtype)
    normed = x.new_empty(x.shape)
    launch_program(program, (num_ctas,), problem.device, *_operands(x, norm, weight, bias), out, normed)
    return out, normed


def gated_linear_gemv(
    problem: GatedProblem, x: Tensor, norm: NormTensors | None, weight: Packed, bias: Tensor | None
) -> Tensor:
    size = problem.activation.intermediate_size
    constants = activation_bits(problem.activation.activation)
    program, num_ctas = _plan("gemm/gemv/gemv_gated.cu", problem, len(x), OUTPUTS=size, **constants)
    out = x.new_empty(len(x), size)
    launch_program(program, (num_ctas,), problem.device, *_operands(x, norm, weight, bias), out)
    return out


def rotary_linear_gemv(
    problem: RotaryProblem,
    x: Tensor,
    norm: NormTensors | None,
    weight: Packed,
    bias: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    upcoming: Tensor | None = None,
) -> Tensor:
    rope = problem.rope
    program, num_ctas = _plan(
        "gemm/gemv/gemv_rotary.cu",
        problem,
        len(x),
        HEADS=rope.heads,
        KV_HEADS=rope.kv_heads,
        DIM=rope.head_dim,
        ROTATED=(rope.rotary_dim or rope.head_dim) // 2,
        PAGE_SIZE=rope.block_size,
        HEAD_NORMS=rope.norm_epsilon is not None,
        HEAD_EPSILON_BITS=float_bits(rope.norm_epsilon or 0),
        HEAD_OFFSET_BITS=float_bits(rope.norm_offset),
    )
    queries = x.new_empty(len(x), rope.heads, rope.head_dim)
    prefetched = 0 if upcoming is None else min(upcoming.nbytes, _PREFETCHED_BYTES)
    launch_program(
        program,
        (num_ctas,),
        problem.device,
        *_operands(x, norm, weight, bias),
        queries,
        cache,
        positions,
        slots,
        cos_sin_cache,
        q_norm,
        k_norm,
        upcoming,
        prefetched // (16 * num_ctas),
        cache.stride(0) // 8,
    )
    return queries


def routed_experts_gemv(
    problem: RoutedExpertsProblem,
    x: Tensor,
    scores: Tensor,
    correction_bias: Tensor | None,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    routing = Scores(problem.routing, scores, correction_bias)
    return launch_experts(problem.experts, x, routing, gate_up, down, gate_up_bias, down_bias)
