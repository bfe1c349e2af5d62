# SPDX-License-Identifier: Apache-2.0
"""The routes of the gated delta rule."""

from typing import Any

import torch

from hostler_kernels.ops.gated_delta import reference
from hostler_kernels.ops.gated_delta.reference import DeltaStep, GatedDeltaProblem
from hostler_kernels.ops.state_ring.op import EXAMPLE_SAVES, example_save_ends, random_metadata
from hostler_kernels.runtime.batch import REQUEST, YIELDS
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu, needs_wgmma


def _contract(problem: GatedDeltaProblem) -> str | None:
    return "needs keys of at most 256" if problem.key_dim > 256 else needs_gpu(problem)


def _warpgroup_contract(problem: GatedDeltaProblem) -> str | None:
    if (problem.key_dim, problem.value_dim) != (128, 128) or problem.decays_by_channel:
        return "needs keys and values of 128, and one decay for each head"
    if problem.heads % 4 or problem.heads > 4 * problem.key_heads:
        return "needs a multiple of 4 heads, and at most 4 for each key head"
    return needs_wgmma(problem)


def _example(problem: GatedDeltaProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """The example stops at a few tiles, since the reference is slow, and no kernel depends on the count."""
    tokens = min(tokens, 135)
    depth = problem.draft_depth
    width = sum(problem.sizes)
    metadata, plan = random_metadata(tokens, 20, rng)
    num_decodes = (2 + (depth > 0)) if len(plan) > 1 else int(tokens == 1)
    accepted = plan.new_zeros(len(plan), 1)
    if num_decodes and depth:
        plan[2:3, YIELDS] = 2
        accepted[plan[0, REQUEST]] = depth
    ring = rng.normal(len(plan), depth + 1, width)
    step = DeltaStep(plan, num_decodes, metadata.positions, ring, accepted, example_save_ends(tokens, plan))
    states = rng.normal(
        len(plan) + EXAMPLE_SAVES, problem.heads, problem.key_dim, problem.value_dim, dtype=torch.float32
    )
    log_rates, time_bias = rng.normal(2, problem.heads, scale=1.5, dtype=torch.float32)
    if problem.decays_by_channel:  # from channels that outlast many tiles to those that forget at once
        log_rates = log_rates / 2 + 2
        time_bias = rng.normal(problem.num_decays, scale=4, dtype=torch.float32) - 4
    return rng.normal(tokens, width), states, step, log_rates - 2, time_bias.clone()


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.gated_delta.warpgroup import gated_delta_rule

    return gated_delta_rule


def _load_fused() -> Implementation:
    from hostler_kernels.ops.gated_delta.fused import gated_delta_rule

    return gated_delta_rule


GATED_DELTA_RULE = Operator(
    "delta_rule",
    reference.gated_delta_rule,
    routes=(
        Route("delta.warpgroup", _load_warpgroup, _warpgroup_contract, builds_on=("delta.fused",)),
        Route("delta.fused", _load_fused, _contract),
    ),
    example=_example,
    writes=(1,),
    reference_captures=False,
)
