# SPDX-License-Identifier: Apache-2.0
"""Experts for many tokens, as a grouped GEMM in Triton: assignments are sorted by expert, and cut into tiles.

A program finds its tile from the experts' counts. Bound by memory until an expert has about 300 assignments,
and by the tensor cores past that.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.base import Packed, Plain
from hostler_kernels.gemm.align.expert_lists import find_tile_expert, load_tile, sort_by_expert
from hostler_kernels.gemm.align.row_tiles import max_tiles
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.ops.moe.experts.tile_gemm import (
    Tile,
    expert_tile_gemm,
    run_projections,
    streaming_tile,
    sum_assignments,
)
from hostler_kernels.runtime.jit import kernel, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


def _choose_tile(problem: ExpertsProblem, num_tokens: int) -> tuple[int, Tile]:
    """Returns the number of assignments in a tile, and its other sizes."""
    per_expert = problem.assignments_per_expert(num_tokens)
    k = 128 // problem.dtype.itemsize
    if per_expert <= 8:
        return 16, streaming_tile(problem, num_tokens)
    if per_expert <= 64 or not problem.device.has_large_shared_memory or problem.dtype.itemsize > 2:
        return 64, Tile(n=128, k=k, warps=4, stages=3)
    if isinstance(problem.format, Plain):
        return 128, Tile(n=256, k=k, warps=8, stages=4)
    return 128, Tile(n=128, k=k, warps=4, stages=4)


@kernel("num_tokens")
def _grouped_gemm(
    inputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    biases: tl.tensor | None,
    outputs: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PACKED: tl.constexpr,
    UP: tl.constexpr,
    LIMIT: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    FAN_OUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    pdl_wait(PDL)
    expert, earlier_tiles = find_tile_expert(counts, tile, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert < EXPERTS:
        assignments, mask = load_tile(lists, counts, num_tokens, tile, expert, earlier_tiles, BLOCK_M)
        expert_tile_gemm(
            inputs, weights, scales, factors, biases, outputs, expert, assignments, mask, tl.program_id(0),
            FORMAT, GROUP_SIZE, PACKED, UP, LIMIT, LINEAR, CUBIC, UP_OFFSET,
            FAN_OUT, N, K, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip


def experts_grouped(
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
    by_expert = sort_by_expert(problem.device, topk_ids, problem.num_experts)
    tile_m, tile = _choose_tile(problem, num_tokens)
    results = run_projections(
        problem,
        x,
        topk_ids,
        gate_up,
        down,
        (gate_up_bias, down_bias),
        function=_grouped_gemm,
        tile=tile,
        m_tiles=max_tiles(num_tokens * problem.top_k, problem.num_experts, tile_m),
        lists=by_expert.lists,
        counts=by_expert.counts,
        num_tokens=num_tokens,
        EXPERTS=problem.num_experts,
        BLOCK_EXPERTS=next_power_of_two(problem.num_experts),
        BLOCK_M=tile_m,
    )
    return sum_assignments(problem, results, topk_weights)
