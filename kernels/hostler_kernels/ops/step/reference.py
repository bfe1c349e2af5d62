# SPDX-License-Identifier: Apache-2.0
"""The two ends of a step. Both run on the device, which owns the sequences' tokens and lengths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.runtime.batch import COUNT, FIRST, GENERATED, NOT_YIELDED, Batch, RequestTable, StepShape
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class StepProblem(Problem):
    """The sizes that gather, sampling and commit are bound to."""

    block_size: int
    vocab_size: int
    draft_depth: int = 0  # the most drafts that a chunk verifies; `gather` and `commit` do not read it


def gather(problem: StepProblem, plan: Tensor, table: RequestTable, shape: StepShape) -> Batch:
    """Builds the step's token ids, positions and slot mapping from the request table."""
    tokens = plan.new_zeros(shape.tokens)
    positions = plan.new_zeros(shape.tokens)
    slots = plan.new_full((shape.tokens,), -1)
    lengths = plan.new_zeros(len(plan))
    for chunk, (request, first, count, _, _) in enumerate(plan.tolist()):
        if request < 0:
            continue
        chunk_positions = table.computed[request] + torch.arange(count, dtype=torch.int32, device=plan.device)
        blocks = table.block_table[request, chunk_positions // problem.block_size]
        tokens[first : first + count] = table.tokens[request, chunk_positions]
        positions[first : first + count] = chunk_positions
        slots[first : first + count] = blocks * problem.block_size + chunk_positions % problem.block_size
        lengths[chunk] = table.computed[request] + count
    last = plan[:, FIRST] + plan[:, COUNT] - 1
    return Batch(plan, table.block_table, shape.num_decodes, tokens, positions, slots, lengths, last)


def commit(problem: StepProblem, plan: Tensor, table: RequestTable, sampled: Tensor) -> None:
    """Counts each chunk's tokens as computed, and appends its sampled token if it yields one."""
    for (request, _, count, yields, _), token in zip(
        plan.tolist(), sampled.clamp(min=0).tolist(), strict=True
    ):
        if request < 0:
            continue
        table.computed[request] += count
        if yields:
            table.tokens[request, int(table.computed[request])] = token
            table.marks[request, token] += GENERATED


def verify(
    problem: StepProblem, plan: Tensor, table: RequestTable, sampled: Tensor, out: Tensor, accepted: Tensor
) -> Tensor:
    """Commits each chunk up to its first draft that differs from the sample, and then that sample.

    `sampled` is [chunks, rounds]: after a chunk's last token, and after each draft. The first columns of
    `out` get those that count, and then NOT_YIELDED. `accepted`, [requests], gets the number of right drafts.
    The result is [chunks]: the index of the step's token that each chunk's newest was sampled from.
    """
    out[:, : sampled.shape[1]] = NOT_YIELDED
    last_accepted = plan[:, FIRST] + plan[:, COUNT] - 1
    for chunk, (request, _, count, yields, _) in enumerate(plan.tolist()):
        if request < 0:
            continue
        before = int(table.computed[request]) + count - yields
        samples = sampled[chunk, :yields]
        new_tokens = table.tokens[request, before + 1 :][:yields]
        num_accepted = int((samples[:-1] == new_tokens[:-1]).cumprod(0).sum())
        yielded = samples[: num_accepted + 1]
        out[chunk, : len(yielded)] = yielded
        new_tokens[: len(yielded)] = yielded.clamp(min=0)
        table.marks[request].index_add_(0, yielded.clamp(min=0), torch.full_like(yielded, GENERATED))
        table.computed[request] = before + len(yielded)
        accepted[request] = num_accepted
        last_accepted[chunk] -= yields - len(yielded)
    return last_accepted
