# SPDX-License-Identifier: Apache-2.0
"""Lists each expert's assignments in token order, for the grouped GEMMs, which cut the lists into tiles."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


class ExpertLists(NamedTuple):
    lists: Tensor  # [experts x tokens]: each expert's assignments, at the start of its part
    counts: Tensor  # [experts]


class AssignmentSlice(NamedTuple):
    """A range of a batch's assignments once sorted by expert, so that few experts fall into two slices."""

    experts: Tensor  # [slice size]
    tokens: Tensor  # [slice size]
    indices: Tensor  # [tokens, top_k]: each assignment's index in the slice, or -1 if it lies outside
    by_expert: ExpertLists  # of indices in the slice


@kernel("num_tokens")
def _sort_by_expert(
    topk_ids: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program lists one expert's assignments, of which a token has at most one. Bound by the launch."""
    expert = tl.program_id(0)
    choices = tl.arange(0, BLOCK_TOP_K)[None, :]
    count = expert * 0
    pdl_wait(PDL)
    for start in range(0, num_tokens, BLOCK):
        tokens = (start + tl.arange(0, BLOCK))[:, None]
        all_assignments = tokens * TOP_K + choices
        matches = tl.load(topk_ids + all_assignments, (tokens < num_tokens) & (choices < TOP_K), -1) == expert
        assignments = tl.max(tl.where(matches, all_assignments, -1), 1)
        found = (assignments >= 0).to(tl.int32)
        tl.store(lists + expert * num_tokens + count + tl.cumsum(found) - 1, assignments, assignments >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def sort_by_expert(device: Device, topk_ids: Tensor, num_experts: int) -> ExpertLists:
    num_tokens, top_k = topk_ids.shape
    lists = topk_ids.new_empty(num_experts * num_tokens)
    counts = topk_ids.new_empty(num_experts)
    launch(
        _sort_by_expert,
        (num_experts,),
        device,
        topk_ids,
        lists,
        counts,
        num_tokens,
        TOP_K=top_k,
        BLOCK_TOP_K=next_power_of_two(top_k),
        BLOCK=128 if num_tokens <= 128 else 1024,
        num_warps=4 if num_tokens <= 128 else 8,
    )
    return ExpertLists(lists, counts)


@kernel()
def find_tile_expert(
    counts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Cuts the lists in turn into tiles. Returns a tile's expert, and how many tiles each earlier expert has.

    The grid has room for any routing, so a tile past the last one gets an expert of EXPERTS or more.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    tile_counts = (tl.load(counts + experts, experts < EXPERTS, 0) + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(tile_counts) <= tile
    return tl.sum(is_earlier.to(tl.int32)), tl.where(is_earlier, tile_counts, 0)


@kernel()
def load_tile(
    lists: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    tile: tl.tensor,
    expert: tl.tensor,
    earlier_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's assignments, [BLOCK_M], and which are real. Its spare rows repeat assignment 0."""
    offsets = (tile - tl.sum(earlier_tiles)) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = offsets < tl.load(counts + expert)
    return tl.load(lists + expert * num_tokens + offsets, mask, 0), mask


@kernel("slice_experts", "slice_tokens", "num_tokens", "first", "slice_size")
def _slice_assignments(
    lists: tl.tensor,
    counts: tl.tensor,
    slice_experts: tl.tensor,
    slice_tokens: tl.tensor,
    slice_indices: tl.tensor,
    slice_lists: tl.tensor,
    slice_counts: tl.tensor,
    num_tokens: tl.tensor,
    first: tl.tensor,
    slice_size: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one expert's assignments. Bound by the launch."""
    expert = tl.program_id(0)
    earlier = tl.arange(0, BLOCK_EXPERTS)
    pdl_wait(PDL)
    count = tl.load(counts + expert)
    start = tl.sum(tl.load(counts + earlier, earlier < expert, 0)) - first
    skipped = tl.maximum(-start, 0)
    tl.store(slice_counts + expert, tl.maximum(tl.minimum(count, slice_size - start) - skipped, 0))
    for done in range(0, count, BLOCK):
        offsets = done + tl.arange(0, BLOCK)
        assignments = tl.load(lists + expert * num_tokens + offsets, offsets < count, 0)
        indices = start + offsets
        inside = (offsets < count) & (indices >= 0) & (indices < slice_size)
        tl.store(slice_indices + assignments, tl.where(inside, indices, -1), offsets < count)
        tl.store(slice_lists + expert * num_tokens + offsets - skipped, indices, inside)
        tl.store(slice_experts + indices, expert, inside)
        tl.store(slice_tokens + indices, assignments // TOP_K, inside)


def slice_assignments(
    device: Device, topk_ids: Tensor, by_expert: ExpertLists, first: int, scratch: Tensor
) -> AssignmentSlice:
    """Takes the sorted assignments from index `first` on. `scratch` is int32 [2, slice size]."""
    num_tokens, top_k = topk_ids.shape
    num_experts = len(by_expert.counts)
    lists = torch.empty_like(by_expert.lists)
    counts = torch.empty_like(by_expert.counts)
    indices = topk_ids.new_empty(topk_ids.shape)
    experts, tokens = scratch
    launch(
        _slice_assignments,
        (num_experts,),
        device,
        lists=by_expert.lists,
        counts=by_expert.counts,
        slice_experts=experts,
        slice_tokens=tokens,
        slice_indices=indices,
        slice_lists=lists,
        slice_counts=counts,
        num_tokens=num_tokens,
        first=first,
        slice_size=scratch.shape[1],
        TOP_K=top_k,
        BLOCK_EXPERTS=next_power_of_two(num_experts),
        BLOCK=128,
    )
    return AssignmentSlice(experts, tokens, indices, ExpertLists(lists, counts))
