# SPDX-License-Identifier: Apache-2.0
"""Experts on Volta's tensor cores. One token's expert ids are read directly, and those of more are sorted."""

import math

from torch import Tensor

from hostler_kernels.formats.base import Format, Packed
from hostler_kernels.gemm.align.row_tiles import (
    RowTiles,
    max_tiles,
    tile_per_assignment,
    tile_table_shape,
    tiles_by_expert,
)
from hostler_kernels.gemm.volta.qpn import choose_tile_m, qpn_gemm
from hostler_kernels.ops.activation.fused import activation
from hostler_kernels.ops.moe.experts.act_order import in_held_order
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem, padded_inputs
from hostler_kernels.ops.moe.experts.tile_gemm import sum_assignments
from hostler_kernels.runtime.rounding import next_power_of_two

_Projection = tuple[Packed, Tensor | None]  # the experts' matrices, and their biases


def experts_qpn_single_token(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    tiles = tile_per_assignment(topk_ids, choose_tile_m(1))
    return _run_experts(problem, x, topk_ids, topk_weights, (gate_up, gate_up_bias), (down, down_bias), tiles)


def experts_qpn_grouped(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    # A tile has room for twice the mean, since the kernel skips its empty eights.
    tile_m = choose_tile_m(math.ceil(2 * problem.assignments_per_expert(len(x))))
    table = topk_ids.new_empty(tile_table_shape(topk_ids.numel(), problem.num_experts, tile_m))
    tiles = tiles_by_expert(problem.device, topk_ids, problem.num_experts, table)
    return _run_experts(problem, x, topk_ids, topk_weights, (gate_up, gate_up_bias), (down, down_bias), tiles)


def _run_experts(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: _Projection,
    down: _Projection,
    tiles: RowTiles,
) -> Tensor:
    busy_tiles = max_tiles(next_power_of_two(len(x)) * problem.top_k, problem.num_experts, tiles.tile_m)

    def project(inputs: Tensor, format: Format, projection: _Projection, n: int) -> Tensor:
        packed, bias = projection
        inputs, weight = in_held_order(problem.device, format, inputs, packed, topk_ids)
        out = x.new_empty(topk_weights.numel(), n)
        return qpn_gemm(
            problem.device, format, inputs, weight, out, tiles=tiles, busy_tiles=busy_tiles, bias=bias
        )

    up_format, down_format = problem.formats
    inputs = padded_inputs(problem, x)
    intermediate = activation(
        problem.activation_problem, project(inputs, up_format, gate_up, 2 * problem.intermediate_size)
    )
    return sum_assignments(
        problem, project(intermediate, down_format, down, problem.hidden_size), topk_weights
    )
