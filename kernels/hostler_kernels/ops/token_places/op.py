# SPDX-License-Identifier: Apache-2.0
"""The routes of the tokens' places."""

from typing import Any

from hostler_kernels.ops.token_places import reference
from hostler_kernels.ops.token_places.reference import GroupsProblem
from hostler_kernels.runtime.batch import COUNT, FIRST, PLAN_WIDTH, REQUEST
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Problem, Route, needs_gpu


def _chunks_example(problem: Problem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Decodes, a prefill, and the padding that a graph adds, whose last chunk is empty."""
    positions = rng.integers(0, 999, tokens)
    num_decodes = min(3, tokens - 1)
    num_spare = (tokens - num_decodes) // 4
    counts = positions.new_tensor([*[1] * num_decodes, tokens - num_decodes - num_spare, num_spare, 0])
    plan = positions.new_zeros(len(counts), PLAN_WIDTH)
    plan[:, REQUEST] = rng.permutation(len(counts))
    plan[-2:, REQUEST] = -1
    plan[:, FIRST] = counts.cumsum(0) - counts
    plan[:, COUNT] = counts
    return positions, plan


def _groups_example(problem: GroupsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    positions = rng.integers(0, 999, tokens)
    positions[::2] = positions[::2] * problem.ratio + problem.ratio - 1
    slots = rng.integers(0, 9999, tokens)
    slots[2::5] = -1
    return positions, slots


def _load_chunks() -> Implementation:
    from hostler_kernels.ops.token_places.fused import place_in_chunks

    return place_in_chunks


def _load_groups() -> Implementation:
    from hostler_kernels.ops.token_places.fused import place_in_groups

    return place_in_groups


CHUNK_PLACES = Operator(
    "chunk_places",
    reference.place_in_chunks,
    routes=(Route[Problem]("step.chunks", _load_chunks, needs_gpu, batch_invariant=True),),
    example=_chunks_example,
)
GROUP_PLACES = Operator(
    "group_places",
    reference.place_in_groups,
    routes=(Route[GroupsProblem]("step.groups", _load_groups, needs_gpu, batch_invariant=True),),
    example=_groups_example,
)
