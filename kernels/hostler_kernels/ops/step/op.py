# SPDX-License-Identifier: Apache-2.0
"""The routes of a step's gather, commit and verify."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.step import reference
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.runtime.batch import NO_TOKEN, YIELDS, RequestTable, StepShape
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu


def random_step(
    problem: StepProblem, counts: Sequence[int], computed: Sequence[int], rng: RandomInputs
) -> tuple[Tensor, RequestTable, StepShape]:
    """Plans chunks of `counts` tokens that follow `computed` ones, on shuffled requests and scattered blocks.

    The third chunk is padding, if it has one token.
    """
    device = problem.device.torch_device
    lengths = [before + count for before, count in zip(computed, counts, strict=True)]
    table = RequestTable.allocate(len(counts), max(lengths), problem.block_size, problem.vocab_size, device)
    table.tokens.copy_(rng.integers(0, problem.vocab_size, *table.tokens.shape))
    num_blocks = [ceil_div(length, problem.block_size) for length in lengths]
    blocks = rng.permutation(sum(num_blocks)).split(num_blocks)
    firsts = [0, *itertools.accumulate(counts)]
    plan = []
    for chunk, request in enumerate(rng.permutation(len(counts)).tolist()):
        table.computed[request] = computed[chunk]
        table.block_table[request, : num_blocks[chunk]] = blocks[chunk]
        is_padding = chunk == 2 and counts[chunk] == 1
        yields = chunk % 7 != 6
        masked = chunk % 3 == 1
        plan.append([-1 if is_padding else request, firsts[chunk], counts[chunk], yields, masked])
    shape = StepShape(tokens=sum(counts), num_decodes=counts.count(1), longest=max(counts))
    return torch.tensor(plan, dtype=torch.int32, device=device), table, shape


def gather_example(
    problem: StepProblem, chunks: int, rng: RandomInputs
) -> tuple[Tensor, RequestTable, StepShape]:
    counts = [1] * (chunks - chunks // 3) + rng.integers(2, 400, chunks // 3).tolist()
    return random_step(problem, counts, rng.integers(0, 300, chunks).tolist(), rng)


def _commit_example(problem: StepProblem, chunks: int, rng: RandomInputs) -> tuple[Any, ...]:
    plan, table, _ = gather_example(problem, chunks, rng)
    sampled = rng.integers(0, problem.vocab_size, chunks)
    sampled[1::8] = NO_TOKEN
    return plan, table, sampled


def _verify_example(problem: StepProblem, chunks: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Chunks have every number of drafts. Most samples equal theirs, and many equal each other."""
    num_rounds = 1 + problem.draft_depth
    counts = [num_rounds - chunk % num_rounds for chunk in range(chunks)]
    computed = rng.integers(0, 300, chunks).tolist()
    plan, table, _ = random_step(problem, counts, computed, rng)
    plan[:, YIELDS] *= plan.new_tensor(counts)
    table.tokens.remainder_(5)
    sampled = rng.integers(NO_TOKEN, 5, chunks, num_rounds)
    for chunk, (request, _, count, _, _) in enumerate(plan.tolist()):
        num_right = count - 1 if chunk % 2 else count // 2
        sampled[chunk, :num_right] = table.tokens[request, computed[chunk] + 1 :][:num_right]
    return (
        plan,
        table,
        sampled,
        rng.integers(0, 5, chunks, num_rounds + 2),
        rng.integers(0, 5, chunks, 3)[:, 0],
    )


def _load_gather() -> Implementation:
    from hostler_kernels.ops.step.fused import gather

    return gather


def _load_commit() -> Implementation:
    from hostler_kernels.ops.step.fused import commit

    return commit


def _load_verify() -> Implementation:
    from hostler_kernels.ops.step.fused import verify

    return verify


GATHER = Operator(
    "gather",
    reference.gather,
    routes=(Route[StepProblem]("step.gather", _load_gather, needs_gpu, batch_invariant=True),),
    example=gather_example,
    reference_captures=False,
)
COMMIT = Operator(
    "commit",
    reference.commit,
    routes=(Route[StepProblem]("step.commit", _load_commit, needs_gpu, batch_invariant=True),),
    example=_commit_example,
    writes=(1,),
    reference_captures=False,
)
VERIFY = Operator(
    "verify",
    reference.verify,
    routes=(Route[StepProblem]("step.verify", _load_verify, needs_gpu, batch_invariant=True),),
    example=_verify_example,
    writes=(1, 3, 4),
    reference_captures=False,
)
