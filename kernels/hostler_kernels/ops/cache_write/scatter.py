# SPDX-License-Identifier: Apache-2.0
"""The cache write in Triton. A program stores several of one token's vectors. Bound by memory."""

import math

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.kv_triton import write_kv
from hostler_kernels.ops.cache_write.reference import CacheWriteProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_VECTORS_PER_PROGRAM = 8


@kernel()
def store_entries(
    page_ptrs: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    vectors: tl.tensor,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Stores one token's vectors, which have zeros past DIM, in their pages at its offset."""
    if FORMAT is None:
        dims = tl.arange(0, vectors.shape[1])[None, :]
        tl.store((page_ptrs + offset * DIM)[:, None] + dims, vectors, mask[:, None] & (dims < DIM))
    else:
        write_kv(page_ptrs, offset, mask, vectors.to(tl.float32), FORMAT, DIM, PAGE_SIZE)


@kernel()
def _cache_write(
    entries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    token_stride: tl.tensor,
    page_stride: tl.tensor,
    FORMAT: tl.constexpr,
    VECTORS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    vector_ids = tl.program_id(1) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    pdl_wait(PDL)
    slot = tl.load(slots + token).to(tl.int64)
    mask = (vector_ids < VECTORS) & (slot >= 0)
    vectors = tl.load(
        entries + token * token_stride + vector_ids[:, None] * DIM + dims, mask[:, None] & (dims < DIM), 0
    )
    page_ptrs = cache + slot // PAGE_SIZE * page_stride + vector_ids * (PAGE_SIZE * ENTRY_WIDTH)
    store_entries(page_ptrs, slot % PAGE_SIZE, mask, vectors, FORMAT, DIM, PAGE_SIZE)


def cache_write(problem: CacheWriteProblem, entries: Tensor, cache: Tensor, slots: Tensor) -> None:
    launch(
        _cache_write,
        (entries.shape[0], ceil_div(math.prod(problem.vectors), _VECTORS_PER_PROGRAM)),
        problem.device,
        entries,
        cache,
        slots,
        token_stride=entries.stride(0),
        page_stride=cache.stride(0),
        FORMAT=problem.format.name if problem.format else None,
        VECTORS=math.prod(problem.vectors),
        DIM=problem.head_dim,
        PAGE_SIZE=problem.block_size,
        ENTRY_WIDTH=cache.shape[-1],
        BLOCK_VECTORS=_VECTORS_PER_PROGRAM,
        BLOCK_DIM=next_power_of_two(problem.head_dim),
    )
