# SPDX-License-Identifier: Apache-2.0
"""The bookkeeping of a step with drafts. Plans are as in `runtime/batch.py`, and all indices are int32."""

from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.runtime.batch import COUNT, FIRST, MASKED, REQUEST, YIELDS
from hostler_kernels.runtime.routes import Problem


class Chain(NamedTuple):
    """What a draft layer's passes read and write of each request."""

    tokens: Tensor  # [requests, max length + 1]: the request table's
    computed: Tensor  # [requests]: the request table's, once the step has been verified
    allocated: Tensor  # [requests]: the positions that each has blocks for. Drafts past them are zeros.
    advanced: Tensor  # [requests]: stands in for `computed` in the pass over a draft


class ChainLink(NamedTuple):
    """What follows one draft."""

    drafts: Tensor  # [chunks]
    pass_plan: Tensor  # runs the draft layer over these drafts
    sample_plan: Tensor  # draws the next, with the noise that will verify it


def as_decodes(plan: Tensor, lengths: Tensor, num_decodes: int, num_drafts: int) -> tuple[Tensor, Tensor]:
    """Returns a batch's plan and lengths, with a chunk for each token of its first `num_decodes` chunks."""
    indices = torch.arange(num_decodes + num_drafts, dtype=torch.int32, device=plan.device)
    chunk_ids = torch.bucketize(indices, plan[:, FIRST].contiguous(), right=True) - 1
    decodes = plan[chunk_ids]
    num_later = decodes[:, FIRST] + decodes[:, COUNT] - 1 - indices
    own_lengths = (lengths[chunk_ids] - num_later) * (decodes[:, REQUEST] >= 0)
    decodes[:, FIRST] = indices
    decodes[:, COUNT].fill_(1)
    return torch.cat([decodes, plan[num_decodes:]]), torch.cat([own_lengths, lengths[num_decodes:]])


def split_drafts(
    problem: Problem, plan: Tensor, lengths: Tensor, num_decodes: int, num_drafts: int
) -> tuple[Tensor, Tensor]:
    return as_decodes(plan, lengths, num_decodes, num_drafts)


def plan_rounds(problem: Problem, plan: Tensor, num_rounds: int) -> tuple[Tensor, Tensor]:
    """Returns the sampler's plan, [chunks x rounds, PLAN_WIDTH], and the token that each row samples from.

    A round is its chunk, cut off after as many drafts as the round's number. Where a chunk has fewer, the row
    is padding, and repeats the chunk's last token.
    """
    indices = torch.arange(len(plan) * num_rounds, dtype=torch.int32, device=plan.device)
    rows = plan[indices // num_rounds]
    drafts_left = (rows[:, YIELDS] - 1).clamp(min=0) - indices % num_rounds
    sampled_from = rows[:, FIRST] + rows[:, COUNT] - 1 - drafts_left.clamp(min=0)
    rows[:, REQUEST].masked_fill_(drafts_left < 0, -1)
    rows[:, FIRST] = indices
    rows[:, COUNT].sub_(drafts_left)
    rows[:, YIELDS].sub_(drafts_left)
    return rows, sampled_from


def take_rows(problem: Problem, indices: Tensor, source: Tensor) -> Tensor:
    """Returns those rows of [tokens, ...], whose rows are contiguous and a multiple of four bytes long."""
    return source.index_select(0, indices)


def next_tokens(problem: Problem, requests: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Returns the token that follows each of a step's in the request table's `tokens`, or 0 for padding."""
    return tokens[requests.clamp(min=0), positions + 1] * (requests >= 0)


def extend_chain(
    problem: Problem, plan: Tensor, sampled: Tensor, chain: Chain, out: Tensor, column: int, ahead: int
) -> ChainLink:
    """Writes each chunk's draft that lies `ahead` of its last token, into the chain and a column of `out`.

    With `ahead` at 0 there is none yet, and only the `sample_plan` counts.
    """
    drafts = sampled.clamp(min=0)
    requests = plan[:, REQUEST].masked_fill(plan[:, YIELDS] == 0, -1)
    slots = requests.clamp(min=0)
    positions = chain.computed[slots] + ahead
    if ahead:
        out[:, column] = drafts
        is_wanted = requests >= 0
        has_place = is_wanted & (positions < chain.tokens.shape[1])
        chain.tokens[slots[has_place], positions[has_place]] = drafts[has_place]
        chain.advanced[slots[is_wanted]] = positions[is_wanted] - 1

    def plan_of(count: int, last_positions: Tensor) -> Tensor:
        rows = plan.clone()
        rows[:, REQUEST] = requests.masked_fill(last_positions >= chain.allocated[slots], -1)
        rows[:, FIRST] = torch.arange(len(plan), device=plan.device)
        rows[:, COUNT] = count
        rows[:, MASKED] = 0
        return rows

    return ChainLink(drafts, pass_plan=plan_of(1, positions), sample_plan=plan_of(ahead + 1, positions + 1))
