# SPDX-License-Identifier: Apache-2.0
"""The distributed top-k of DCP, with one program for each token. Its second half is `global_topk.cu`."""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.dcp.reference import LAST_POSITION, POSITION_BITS, DistributedTopKProblem
from hostler_kernels.ops.attention.indexer.radix import radix_threads
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

_LAST_POSITION = tl.constexpr(LAST_POSITION)
_POSITION_BITS = tl.constexpr(POSITION_BITS)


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


def pack_candidates(problem: DistributedTopKProblem, scores: Tensor, local_topk: Tensor) -> Tensor:
    block = next_power_of_two(problem.top_k)
    candidates = torch.empty_like(local_topk, dtype=torch.int64)
    launch(
        _pack_candidates,
        (len(local_topk),),
        problem.device,
        scores,
        local_topk,
        candidates,
        score_stride=scores.stride(0),
        TOP_K=problem.top_k,
        RANK=problem.rank,
        WORLD_SIZE=problem.world_size,
        BLOCK=block,
        num_warps=1 if block < 256 else 16,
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
    program = Program.of(
        "ops/attention/dcp/global_topk.cu",
        threads=radix_threads(problem.top_k),
        TOP_K=problem.top_k,
        PAGE_SIZE=problem.page_size,
        RANK=problem.rank,
        WORLD_SIZE=problem.world_size,
        POSITION_BITS=POSITION_BITS,
    )
    launch_program(
        program,
        (len(requests),),
        problem.device,
        requests,
        candidates[0],
        block_table[0],
        slots,
        candidates.stride(0),
        block_table.stride(0),
    )
    return slots
