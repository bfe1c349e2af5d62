# SPDX-License-Identifier: Apache-2.0
"""The tokens' places in Triton, as one kernel each. Bound by the launch.

Other kernels read these results before they wait, so these two take no part in dependent launch: the next
kernel starts only once they have ended.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.token_places.reference import ChunkPlaces, GroupsProblem
from hostler_kernels.runtime.batch import TokenMetadata
from hostler_kernels.runtime.batch_triton import read_chunk
from hostler_kernels.runtime.jit import kernel, launch
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Problem

_BLOCK = 512


@kernel()
def _place_in_chunks(
    plan: tl.tensor,
    positions: tl.tensor,
    chunk_ids: tl.tensor,
    requests: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    lengths: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk. The chunks cover every token, as the step's gather needs too."""
    chunk = tl.program_id(0)
    request, first, count = read_chunk(plan, chunk)
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < count
        tl.store(chunk_ids + first + offsets, chunk, mask)
        tl.store(requests + first + offsets, request, mask)
        tl.store(before + first + offsets, offsets, mask)
        tl.store(after + first + offsets, count - 1 - offsets, mask)
        position = tl.load(positions + first + offsets, mask & (request >= 0), -1)
        tl.store(lengths + first + offsets, position + 1, mask)


@kernel("num_tokens")
def _place_in_groups(
    positions: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    group_slots: tl.tensor,
    num_tokens: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tokens < num_tokens
    position = tl.load(positions + tokens, mask, 0)
    slot = tl.load(slots + tokens, mask, 0)
    ends_group = (position % RATIO == RATIO - 1) & (slot >= 0)
    tl.store(starts + tokens, position - position % RATIO, mask)
    tl.store(group_slots + tokens, tl.where(ends_group, slot // RATIO, -1), mask)


def place_in_chunks(problem: Problem, positions: Tensor, plan: Tensor) -> ChunkPlaces:
    chunk_ids = torch.empty_like(positions, dtype=torch.int64)
    requests, before, after, lengths = (torch.empty_like(positions) for _ in range(4))
    device = replace(problem.device, allows_pdl=False)
    outputs = (chunk_ids, requests, before, after, lengths)
    launch(_place_in_chunks, (len(plan),), device, plan, positions, *outputs, BLOCK=_BLOCK)
    return ChunkPlaces(chunk_ids, TokenMetadata(requests, positions, before=before, after=after), lengths)


def place_in_groups(problem: GroupsProblem, positions: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    starts = torch.empty_like(positions)
    group_slots = torch.empty_like(slots)
    launch(
        _place_in_groups,
        (ceil_div(len(positions), _BLOCK),),
        replace(problem.device, allows_pdl=False),
        positions,
        slots,
        starts,
        group_slots,
        num_tokens=len(positions),
        RATIO=problem.ratio,
        BLOCK=_BLOCK,
    )
    return starts, group_slots
