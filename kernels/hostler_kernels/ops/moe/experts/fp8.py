# SPDX-License-Identifier: Apache-2.0
"""Experts on the FP8 tensor cores: two grouped GEMMs in Triton, with an activation between that writes FP8.

A token is rounded once for all of its experts. A program takes one tile of gemm/fp8/tile.py, which it finds
from the experts' counts. Bound by memory until an expert has about 300 assignments.
"""

from collections.abc import Iterator
from typing import Any

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.fp8_activations import rounding_comparisons, with_fp8
from hostler_kernels.gemm.align.expert_lists import ExpertLists, find_tile_expert, load_tile, sort_by_expert
from hostler_kernels.gemm.align.row_tiles import max_tiles
from hostler_kernels.gemm.fp8.tile import BLOCK_N, Operands, dot_fp8, tile_arguments
from hostler_kernels.ops.activation.fp8 import quantized, round_rows
from hostler_kernels.ops.activation.reference import activation
from hostler_kernels.ops.moe.experts import reference
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem, padded_inputs
from hostler_kernels.ops.moe.experts.tile_gemm import sum_assignments
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two
from hostler_kernels.runtime.routes import Implementation


@kernel("num_tokens")
def _grouped_gemm(
    x_words: tl.tensor,
    x_scales: tl.tensor,
    padded_rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor | None,
    biases: tl.tensor | None,
    out: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    FORMAT: tl.constexpr,
    INT_GROUP: tl.constexpr,
    BY_GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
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
    """FAN_OUT assignments read each row of the inputs."""
    tile = tl.program_id(1)
    pdl_wait(PDL)
    expert, earlier_tiles = find_tile_expert(counts, tile, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if expert < EXPERTS:
        assignments, mask = load_tile(lists, counts, num_tokens, tile, expert, earlier_tiles, BLOCK_M)
        assignments = assignments.to(tl.int64)
        columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
        # The experts count as one tall matrix.
        expert_start = expert.to(tl.int64) * N
        rows = expert_start + tl.minimum(columns, N - 1)
        sums = dot_fp8(
            x_words, x_scales, padded_rows, assignments // FAN_OUT, codes, scales, factors,
            expert_start + tl.program_id(0) * BLOCK_N, rows, FORMAT, INT_GROUP, BY_GROUP, NATIVE, K, BLOCK_K,
        )  # fmt: skip
        if biases is not None:
            sums += tl.load(biases + rows).to(tl.float32)[None, :]
        tl.store(
            out + assignments[:, None] * N + columns[None, :], sums, mask[:, None] & (columns < N)[None, :]
        )


def _project(
    problem: ExpertsProblem, by_expert: ExpertLists, operands: Operands, bias: Tensor | None
) -> Tensor:
    """Returns [assignments, outputs]. The inputs have a row for each token, or for each assignment."""
    num_tokens = len(by_expert.lists) // problem.num_experts
    num_assignments = num_tokens * problem.top_k
    outputs = operands.weight[0].shape[1]
    out = by_expert.lists.new_empty(num_assignments, outputs, dtype=problem.dtype)
    block_m = 128 if problem.assignments_per_expert(num_tokens) > 64 else 64
    launch(
        _grouped_gemm,
        (ceil_div(outputs, BLOCK_N), max_tiles(num_assignments, problem.num_experts, block_m)),
        problem.device,
        **tile_arguments(problem.device, operands, block_m),
        biases=bias,
        out=out,
        lists=by_expert.lists,
        counts=by_expert.counts,
        num_tokens=num_tokens,
        FAN_OUT=num_assignments // operands.inputs.num_rows,
        N=outputs,
        EXPERTS=problem.num_experts,
        BLOCK_EXPERTS=next_power_of_two(problem.num_experts),
    )
    return out


def _project_up(
    problem: ExpertsProblem, by_expert: ExpertLists, x: Tensor, gate_up: Packed, bias: Tensor | None
) -> Tensor:
    inputs = quantized(problem.device, padded_inputs(problem, x), problem.schemes[0])
    return _project(problem, by_expert, Operands(inputs, problem.format, gate_up), bias)


def experts_fp8(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    by_expert = sort_by_expert(problem.device, topk_ids, problem.num_experts)
    gates_and_values = _project_up(problem, by_expert, x, gate_up, gate_up_bias)
    intermediate = round_rows(problem.device, gates_and_values, problem.schemes[1], problem.activation)
    del gates_and_values
    results = _project(problem, by_expert, Operands(intermediate, problem.formats[1], down), down_bias)
    return sum_assignments(problem, results, topk_weights)


def compare_by_stage(
    function: Implementation, problem: ExpertsProblem, *arguments: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each stage's reference starts from the route's own inputs, since rounding amplifies any difference."""
    x, topk_ids, topk_weights, gate_up, down, gate_up_bias, down_bias = arguments
    out = function(problem, *arguments)
    by_expert = sort_by_expert(problem.device, topk_ids, problem.num_experts)
    gates_and_values = _project_up(problem, by_expert, x, gate_up, gate_up_bias)
    yield gates_and_values, reference.fp8_project_up(problem, x, topk_ids, gate_up, gate_up_bias)
    intermediate = round_rows(problem.device, gates_and_values, problem.schemes[1], problem.activation)
    yield from rounding_comparisons(intermediate, activation(problem.activation_problem, gates_and_values))
    yield (
        out,
        reference.fp8_project_down(
            problem, with_fp8(None, intermediate), topk_ids, topk_weights, down, down_bias
        ),
    )
