# SPDX-License-Identifier: Apache-2.0
"""Copies a cache's pages in Triton. A program takes a part of one plane of one page. Bound by memory."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.dcp.reference import PagesProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_BLOCK = 1024


@kernel("block_stride", "rank_stride")
def _order_plane(
    out: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor | None,
    block_stride: tl.tensor,
    rank_stride: tl.tensor,
    RANKS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    START: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is [blocks, pages of a block, parts]. The plane is at START, with WORDS for each entry."""
    block = tl.program_id(0).to(tl.int64)
    words = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    mask = words < PAGE_SIZE * WORDS
    position = tl.program_id(1) * PAGE_SIZE + words // WORDS
    target = out + (block * RANKS + tl.program_id(1)) * PAGE_WORDS + START + words
    pdl_wait(PDL)
    if blocks is not None:
        block = tl.load(blocks + block).to(tl.int64)
    page = pages + block * block_stride + (position % RANKS).to(tl.int64) * rank_stride
    tl.store(target, tl.load(page + START + position // RANKS * WORDS + words % WORDS, mask), mask)


def order_pages(problem: PagesProblem, out: Tensor, pages: Tensor, blocks: Tensor | None) -> None:
    start = 0
    for words in problem.plane_words:
        size = problem.page_size * words
        block = min(_BLOCK, next_power_of_two(size))
        launch(
            _order_plane,
            (len(out), problem.world_size, ceil_div(size, block)),
            problem.device,
            out,
            pages,
            blocks,
            block_stride=pages.stride(0),
            rank_stride=pages.stride(1),
            RANKS=problem.world_size,
            PAGE_SIZE=problem.page_size,
            PAGE_WORDS=out.shape[2],
            START=start,
            WORDS=words,
            BLOCK=block,
        )
        start += size
