# SPDX-License-Identifier: Apache-2.0
"""Arithmetic on a step's positions, which several layers share. Every tensor but the plan is [tokens]."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.runtime.batch import COUNT, FIRST, REQUEST, TokenMetadata
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class GroupsProblem(Problem):
    ratio: int  # the tokens in a group


class ChunkPlaces(NamedTuple):
    chunk_ids: Tensor  # in int64
    metadata: TokenMetadata
    context_lengths: Tensor  # of each token's sequence up to and including itself, or 0 for padding


def chunk_places(positions: Tensor, plan: Tensor) -> ChunkPlaces:
    indices = torch.arange(len(positions), dtype=torch.int32, device=plan.device)
    chunk_ids = torch.bucketize(indices, plan[:, FIRST].contiguous(), right=True) - 1
    chunks = plan.index_select(0, chunk_ids)
    before = indices - chunks[:, FIRST]
    requests = chunks[:, REQUEST].contiguous()
    metadata = TokenMetadata(requests, positions, before=before, after=chunks[:, COUNT] - 1 - before)
    return ChunkPlaces(chunk_ids, metadata, (positions + 1) * (requests >= 0))


def place_in_chunks(problem: Problem, positions: Tensor, plan: Tensor) -> ChunkPlaces:
    return chunk_places(positions, plan)


def place_in_groups(problem: GroupsProblem, positions: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the position at which each token's group starts, and its slot: -1 unless the token ends it."""
    offsets = positions % problem.ratio
    return positions - offsets, torch.where(offsets == problem.ratio - 1, slots // problem.ratio, -1)
