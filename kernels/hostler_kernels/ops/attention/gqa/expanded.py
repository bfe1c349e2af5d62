# SPDX-License-Identifier: Apache-2.0
"""GQA prefill over a quantized cache, which is dequantized once and not for each tile of queries.

One kernel expands the blocks that the prompts see into scratch memory, which has the layout of a plain cache.
It is bound by memory. A prompt for which there is no room is read where it lies, by a second launch of
attention. Each launch finds a length of 0 for the other's prompts, so the host need not know which fit.
"""

import functools
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.kv_triton import read_kv
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem, Expansion
from hostler_kernels.runtime.arena import bytes_for
from hostler_kernels.runtime.batch import COUNT, REQUEST, Batch
from hostler_kernels.runtime.batch_triton import PLAN_STRIDE
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two
from hostler_kernels.runtime.routes import Implementation

_REQUEST = tl.constexpr(REQUEST)
_COUNT = tl.constexpr(COUNT)
_WINDOW_ALIGNMENT = tl.constexpr(64)  # A kernel may start to read at the multiple of this before a window.
_TILE_VALUES = 4096
_PROGRAMS_PER_SM = 8


@kernel("table_stride", "num_decodes", "num_chunks", "room")
def _expand_blocks(
    cache: tl.tensor,
    plan: tl.tensor,
    lengths: tl.tensor,
    block_table: tl.tensor,
    scratch: tl.tensor,
    scratch_table: tl.tensor,
    expanded_lengths: tl.tensor,
    other_lengths: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    num_decodes: tl.tensor,
    num_chunks: tl.tensor,
    room: tl.tensor,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is [a block's pages, programs that share the blocks]. `scratch` has `room` blocks."""
    PARTS: tl.constexpr = PAGE_SIZE // BLOCK_KEYS
    page = tl.program_id(0)
    chunks = num_decodes + tl.arange(0, BLOCK_CHUNKS)
    is_prompt = chunks < num_chunks
    pdl_wait(PDL)
    all_lengths = tl.load(lengths + chunks, is_prompt, 0)
    requests = tl.load(plan + chunks * PLAN_STRIDE + _REQUEST, is_prompt, 0)
    first_blocks = tl.zeros([BLOCK_CHUNKS], tl.int32)
    if WINDOW is not None:
        counts = tl.load(plan + chunks * PLAN_STRIDE + _COUNT, is_prompt, 0)
        first_keys = tl.maximum(all_lengths - counts + 1 - WINDOW, 0)
        first_blocks = first_keys // _WINDOW_ALIGNMENT * _WINDOW_ALIGNMENT // PAGE_SIZE
    sizes = tl.cdiv(all_lengths, PAGE_SIZE) - first_blocks
    ends = tl.cumsum(tl.where(sizes <= room, sizes, 0))
    fits = (sizes <= room) & (ends <= room)
    if (page == 0) & (tl.program_id(1) == 0):
        tl.store(expanded_lengths + chunks, tl.where(fits, all_lengths, 0), is_prompt)
        tl.store(other_lengths + chunks, tl.where(fits, 0, all_lengths), is_prompt)

    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for chunk in range(num_chunks - num_decodes):
        is_own = fits & (chunks == num_decodes + chunk)
        size = tl.sum(tl.where(is_own, sizes, 0))
        if size > 0:
            start = tl.sum(tl.where(is_own, ends, 0)) - size
            first_block = tl.sum(tl.where(is_own, first_blocks, 0))
            row = tl.sum(tl.where(is_own, requests, 0)).to(tl.int64) * table_stride + first_block
            for part in range(tl.program_id(1), size * PARTS, tl.num_programs(1)):
                index = part // PARTS
                offsets = part % PARTS * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
                block = tl.load(block_table + row + index).to(tl.int64)
                source = cache + block * page_stride + page * PAGE_SIZE * ENTRY_WIDTH
                entries = read_kv(source, offsets, offsets < PAGE_SIZE, FORMAT, DIM, PAGE_SIZE, BLOCK_DIM)
                target = ((start + index).to(tl.int64) * tl.num_programs(0) + page) * PAGE_SIZE + offsets
                tl.store(scratch + target[:, None] * DIM + dims, entries, dims < DIM)
                tl.store(scratch_table + row + index, start + index, (page == 0) & (part % PARTS == 0))


def with_expanded_cache(attend: Implementation) -> Implementation:
    """Wraps a route of prefill, which then reads a quantized cache itself only where room runs out."""

    @functools.wraps(attend)
    def expand_and_attend(
        problem: AttentionProblem,
        queries: Tensor,
        out: Tensor,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None,
    ) -> None:
        if expansion := problem.expansion:
            problem = replace(problem, expansion=None)  # The routes' caches must not keep the arena alive.
            scratch, expanded, batch = _expand(problem, expansion, cache, batch)
            attend(replace(problem, format=None), queries, out, scratch, expanded, sinks)
        attend(problem, queries, out, cache, batch, sinks)

    return expand_and_attend


def _expand(
    problem: AttentionProblem, expansion: Expansion, cache: Tensor, batch: Batch
) -> tuple[Tensor, Batch, Batch]:
    """Returns the scratch cache, the batch of the prompts that are in it, and that of the others."""
    assert problem.format
    types = [((expansion.blocks, *cache.shape[1:-1], problem.head_dim), problem.dtype)]
    expansion.arena.reserve(bytes_for(types), cache.device)
    (scratch,) = expansion.arena.views(types)
    table = batch.block_table.new_empty_strided(batch.block_table.shape, batch.block_table.stride())
    expanded = batch._replace(block_table=table, lengths=torch.empty_like(batch.lengths))
    others = batch._replace(lengths=torch.empty_like(batch.lengths))
    block_dim = next_power_of_two(problem.head_dim)
    pages = 2 * problem.kv_heads
    launch(
        _expand_blocks,
        (pages, min(ceil_div(_PROGRAMS_PER_SM * problem.device.num_sms, pages), len(scratch))),
        problem.device,
        cache,
        batch.plan,
        batch.lengths,
        batch.block_table,
        scratch,
        table,
        expanded.lengths,
        others.lengths,
        page_stride=cache.stride(0),
        table_stride=table.stride(0),
        num_decodes=batch.num_decodes,
        num_chunks=len(batch.plan),
        room=len(scratch),
        WINDOW=problem.window,
        DIM=problem.head_dim,
        PAGE_SIZE=problem.block_size,
        FORMAT=problem.format.name,
        ENTRY_WIDTH=cache.shape[-1],
        BLOCK_DIM=block_dim,
        BLOCK_KEYS=min(problem.block_size, _TILE_VALUES // block_dim),
        BLOCK_CHUNKS=next_power_of_two(problem.max_chunks),
    )
    return scratch, expanded, others
