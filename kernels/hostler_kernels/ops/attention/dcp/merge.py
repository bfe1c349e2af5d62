# SPDX-License-Identifier: Apache-2.0
"""Packs the ranks' attention for the all-to-all, and merges it by LSE where that has left it.

A program takes a whole head. Bound by memory, and for a few tokens by the launch.
"""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.dcp.reference import MergeProblem
from hostler_kernels.ops.attention.merge import Strides, merge_by_lse
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


@kernel()
def _pack_partials(
    partials: tl.tensor,
    lse: tl.tensor,
    messages: tl.tensor,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All are int32, in which a head's result has WORDS. The grid is [tokens, RANKS, HEADS]."""
    token = tl.program_id(0).to(tl.int64)
    source = (token * RANKS + tl.program_id(1)) * HEADS + tl.program_id(2)
    target = token * HEADS + tl.program_id(2)
    num_results = tl.num_programs(0).to(tl.int64) * HEADS
    message = messages + tl.program_id(1) * num_results * (WORDS + 1)
    words = tl.arange(0, BLOCK)
    pdl_wait(PDL)
    result = tl.load(partials + source * WORDS + words, words < WORDS)
    own_lse = tl.load(lse + source)
    tl.store(message + target * WORDS + words, result, words < WORDS)
    tl.store(message + num_results * WORDS + target, own_lse)


def pack_partials(problem: MergeProblem, partials: Tensor, lse: Tensor) -> Tensor:
    words = problem.head_dim * partials.itemsize // 4
    messages = lse.new_empty(problem.world_size, len(lse) * problem.heads * (words + 1), dtype=torch.int32)
    launch(
        _pack_partials,
        (len(lse), problem.world_size, problem.heads),
        problem.device,
        partials.view(torch.int32),
        lse.view(torch.int32),
        messages,
        RANKS=problem.world_size,
        HEADS=problem.heads,
        WORDS=words,
        BLOCK=next_power_of_two(words),
        num_warps=1,
    )
    return messages


def merge_ranks(problem: MergeProblem, partials: Tensor, lse: Tensor) -> Tensor:
    """In both arguments, one rank's heads lie evenly through all tokens, as in `unpack_partials`."""
    out = partials.new_empty(len(partials), problem.heads, problem.head_dim)
    strides = Strides(
        part=partials.stride(1), head=partials.stride(2), lse_part=lse.stride(1), lse_head=lse.stride(2)
    )
    merge_by_lse(
        problem.device,
        partials.transpose(1, 2),
        lse.transpose(1, 2),
        out,
        block_dim=next_power_of_two(problem.head_dim),
        strides=strides,
    )
    return out
