# SPDX-License-Identifier: Apache-2.0
"""FP8 experts times FP8 inputs, on wgmma. The kernel is `moe_wgmma.cu`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.fp8_activations import FP8Activations, rounding_comparisons, with_fp8
from hostler_kernels.gemm.align.expert_lists import sort_by_expert
from hostler_kernels.gemm.wgmma.plan import WgmmaTile
from hostler_kernels.ops.activation.fp8 import quantized, round_rows
from hostler_kernels.ops.activation.reference import activation
from hostler_kernels.ops.moe.experts import reference
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem, padded_inputs
from hostler_kernels.ops.moe.experts.tile_gemm import sum_assignments
from hostler_kernels.ops.moe.experts.warpgroup import Projection, project
from hostler_kernels.runtime.routes import Implementation

_TILE = WgmmaTile(tile_m=112, n_tiles=2, ctas_per_sm=1)  # Two levels of sums leave no registers for more.


def _stages(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> tuple[Tensor, FP8Activations, Tensor]:
    """Returns the activation's result, the same in FP8, and the experts' sum."""
    inputs = quantized(problem.device, padded_inputs(problem, x), problem.schemes[0])
    by_expert = sort_by_expert(problem.device, topk_ids, problem.num_experts)
    activated = project(problem, _TILE, topk_ids, by_expert, inputs, Projection(True, gate_up, gate_up_bias))
    rounded = round_rows(problem.device, activated, problem.schemes[1])
    results = project(problem, _TILE, topk_ids, by_expert, rounded, Projection(False, down, down_bias))
    return activated, rounded, sum_assignments(problem, results, topk_weights)


def experts_fp8_warpgroup(
    problem: ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    return _stages(problem, x, topk_ids, topk_weights, gate_up, down, gate_up_bias, down_bias)[-1]


def compare_by_stage(
    function: Implementation, problem: ExpertsProblem, *arguments: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """As in fp8.py, each stage's reference starts from the route's own inputs."""
    x, topk_ids, topk_weights, gate_up, down, gate_up_bias, down_bias = arguments
    out = function(problem, *arguments)
    activated, rounded, _ = _stages(problem, *arguments)
    gates_and_values = reference.fp8_project_up(problem, x, topk_ids, gate_up, gate_up_bias)
    yield activated, activation(problem.activation_problem, gates_and_values)
    yield from rounding_comparisons(rounded, activated)
    inputs = with_fp8(None, rounded)
    yield out, reference.fp8_project_down(problem, inputs, topk_ids, topk_weights, down, down_bias)
