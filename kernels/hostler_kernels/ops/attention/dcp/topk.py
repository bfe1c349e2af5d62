# SPDX-License-Identifier: Apache-2.0
"""The distributed top-k of DCP in Triton, with one program for each token."""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.dcp.reference import LAST_POSITION, POSITION_BITS, DistributedTopKProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

_LAST_POSITION = tl.constexpr(LAST_POSITION)
_POSITION_BITS = tl.constexpr(POSITION_BITS)
_TOP_BIT = tl.constexpr(1 << 31 + POSITION_BITS)


@kernel("score_stride")
def _pack_candidates(
    scores: tl.tensor,
    local_topk: tl.tensor,
    candidates: tl.tensor,
    score_stride: tl.tensor,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    WORLD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Packs each local entry's score and position into one integer. Bound by the launch."""
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    pdl_wait(PDL)
    entries = tl.load(local_topk + token * TOP_K + offsets, offsets < TOP_K, -1)
    values = tl.load(scores + token * score_stride + entries, entries >= 0, 0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    sort_key = (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True).to(tl.int64)
    tie_break = ((entries * WORLD_SIZE + RANK) ^ _LAST_POSITION).to(tl.int64)
    tl.store(
        candidates + token * TOP_K + offsets,
        tl.where(entries >= 0, sort_key << _POSITION_BITS | tie_break, 0),
        offsets < TOP_K,
    )


@kernel("rank_stride", "table_stride")
def _global_topk(
    requests: tl.tensor,
    candidates: tl.tensor,
    block_table: tl.tensor,
    slots: tl.tensor,
    rank_stride: tl.tensor,
    table_stride: tl.tensor,
    TOP_K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    WORLD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ALL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Holds every rank's candidates in registers, and bisects for the last that is kept.

    Bound by the latency of those reductions.
    """
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    all_ids = tl.arange(0, BLOCK_ALL)
    pdl_wait(PDL)
    all_offsets = all_ids // TOP_K * rank_stride.to(tl.int64) + token * TOP_K + all_ids % TOP_K
    all_candidates = tl.load(candidates + all_offsets, all_ids < WORLD_SIZE * TOP_K, 0)
    # At least TOP_K candidates reach the threshold. It rises a bit at a time, until no more than those do.
    threshold = tl.zeros([], tl.int64)
    bit = tl.full([], _TOP_BIT, tl.int64)
    num_kept = tl.sum((all_candidates > 0).to(tl.int32))
    while (num_kept > TOP_K) & (bit > 0):
        above = tl.sum((all_candidates >= (threshold | bit)).to(tl.int32))
        threshold = tl.where(above >= TOP_K, threshold | bit, threshold)
        num_kept = tl.where(above >= TOP_K, above, num_kept)
        bit = bit >> 1

    local = tl.load(
        candidates + RANK * rank_stride.to(tl.int64) + token * TOP_K + offsets, offsets < TOP_K, 0
    )
    is_kept = (local >= threshold) & (local > 0)
    entries = (~local & _LAST_POSITION).to(tl.int32) // WORLD_SIZE
    blocks = block_table + tl.load(requests + token).to(tl.int64) * table_stride
    slot = tl.load(blocks + entries // PAGE_SIZE, is_kept, 0) * PAGE_SIZE + entries % PAGE_SIZE
    tl.store(slots + token * TOP_K + tl.cumsum(is_kept.to(tl.int32)) - 1, slot, is_kept)
    tl.store(
        slots + token * TOP_K + offsets, -1, (offsets >= tl.sum(is_kept.to(tl.int32))) & (offsets < TOP_K)
    )


def _constants(problem: DistributedTopKProblem) -> dict[str, int]:
    block = next_power_of_two(problem.top_k)
    warps = 1 if block < 256 else 16
    return {
        "TOP_K": problem.top_k,
        "RANK": problem.rank,
        "WORLD_SIZE": problem.world_size,
        "BLOCK": block,
        "num_warps": warps,
    }


def pack_candidates(problem: DistributedTopKProblem, scores: Tensor, local_topk: Tensor) -> Tensor:
    candidates = torch.empty_like(local_topk, dtype=torch.int64)
    launch(
        _pack_candidates,
        (len(local_topk),),
        problem.device,
        scores,
        local_topk,
        candidates,
        score_stride=scores.stride(0),
        **_constants(problem),
    )
    return candidates


def global_topk(
    problem: DistributedTopKProblem,
    requests: Tensor,
    candidates: Tensor,
    block_table: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    slots = requests.new_empty(len(requests), problem.top_k) if out is None else out
    launch(
        _global_topk,
        (len(requests),),
        problem.device,
        requests,
        candidates,
        block_table,
        slots,
        rank_stride=candidates.stride(0),
        table_stride=block_table.stride(0),
        PAGE_SIZE=problem.page_size,
        BLOCK_ALL=next_power_of_two(problem.world_size * problem.top_k),
        **_constants(problem),
    )
    return slots
