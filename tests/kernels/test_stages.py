# SPDX-License-Identifier: Apache-2.0
"""A stage gives the bits of the kernels that it replaces, and its top-k survives any scores."""

import math

import pytest
import torch

from hostler_kernels.activation import SILU
from hostler_kernels.formats.scaled import NVFP4
from hostler_kernels.ops.activation.reference import activation
from hostler_kernels.ops.add_norm.reference import add_norm
from hostler_kernels.ops.linear.gemv import linear_gemv
from hostler_kernels.ops.moe.experts.gemv import experts_gemv
from hostler_kernels.ops.moe.routing.top_k import select_experts
from hostler_kernels.ops.stages.gemv import gated_linear_gemv, routed_experts_gemv
from hostler_kernels.ops.stages.op import GATED_LINEAR, ROUTED_EXPERTS
from hostler_kernels.runtime.screen import TOLERANCES, _wait_for_arguments, difference, example
from tests.kernels.cases import NORMED, gated, routed
from tests.support.driving import on_either_device

pytestmark = pytest.mark.slow


@on_either_device
def test_a_stage_rounds_where_its_parts_do(device):
    """Sums in another order move the last bit of a few results. A missing rounding would move half."""
    problem = gated(device, torch.bfloat16, 96, SILU, 416, False, NVFP4(), NORMED)
    update, norm, weight, _ = example(GATED_LINEAR, problem, 2)
    residual = norm.residual.clone()
    normed = add_norm(problem.norm.add_norm, update, residual, norm.weight, 1)
    _wait_for_arguments(problem)
    expected = activation(problem.activation, linear_gemv(problem.linear, normed, weight, None))
    out = gated_linear_gemv(problem, update, norm, weight, None)
    assert torch.equal(norm.summed, residual)
    assert (out != expected).float().mean() < 0.05


@on_either_device
def test_the_experts_pick_as_the_router_does_among_ties_and_broken_scores(device):
    problem = routed(device, torch.float16, (False,), 70, 3, 32, 16, None)
    x, scores, _, *weights = example(ROUTED_EXPERTS, problem, 4)
    scores[0] = 0
    scores[0, ::2] = -0.0
    scores[2, 2:] = -math.inf
    scores[3] = math.nan
    _wait_for_arguments(problem)
    out = routed_experts_gemv(problem, x, scores, None, *weights)
    expected = experts_gemv(problem.experts, x, *select_experts(problem.routing, scores), *weights)
    faults = [difference(out[row], expected[row], TOLERANCES[torch.float16]) for row in range(3)]
    assert faults == [None] * 3 and out[3].isnan().all()
