# SPDX-License-Identifier: Apache-2.0
"""Block-sparse prefill in which neighbouring tokens share their reads, on wgmma or on mma.

`unite_groups.cu` lists the groups of each tile of tokens, and `block_sparse_wgmma.cu` attends to them.
A tile reads no more than its tokens would by themselves, and no more than dense attention would.
"""

import functools

import torch
from torch import Tensor

from hostler_kernels.ops.attention.block_sparse import split_kv
from hostler_kernels.ops.attention.block_sparse.reference import MIN_SHARING_TOKENS, BlockSparseProblem
from hostler_kernels.ops.attention.gqa.pipeline_plan import (
    PLAN_COLUMNS,
    PipelineTile,
    base_tile,
    persistent_grid,
    pipeline_program,
)
from hostler_kernels.ops.attention.gqa.prefill import count_tiles
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program, aligned_contiguous
from hostler_kernels.runtime.rounding import ceil_div

_UNITE_THREADS = 512


def _max_passes(problem: BlockSparseProblem, tile: PipelineTile) -> int:
    """The stages of keys that a tile takes if its tokens share no group."""
    return ceil_div(tile.rows // problem.group * (1 + problem.top_k) * problem.ratio, tile.keys)


@functools.cache
def _programs(problem: BlockSparseProblem, tile: PipelineTile) -> tuple[Program, Program]:
    max_passes = _max_passes(problem, tile)
    table_bits = (max_passes * tile.keys // problem.ratio * 5 // 4).bit_length()  # a fifth stays empty
    unite = Program.of(
        "ops/attention/block_sparse/unite_groups.cu",
        _UNITE_THREADS,
        shared_bytes=8 << table_bits,
        TOKENS=tile.rows // problem.group,
        KEYS=tile.keys,
        RATIO=problem.ratio,
        TOP_K=problem.top_k,
        MAX_PASSES=max_passes,
        TABLE_BITS=table_bits,
        TOKEN_VECS=problem.heads * problem.head_dim // 8,
        **PLAN_COLUMNS,
    )
    attend = pipeline_program(
        "ops/attention/block_sparse/block_sparse_wgmma.cu",
        tile,
        dtype=problem.dtype,
        format=problem.format,
        kv_heads=problem.kv_heads,
        group=problem.group,
        head_dim=problem.head_dim,
        block_size=problem.block_size,
        scale=problem.head_dim**-0.5,
        RATIO=problem.ratio,
        MAX_PASSES=max_passes,
    )
    return unite, attend


def _block_sparse_attention(
    wgmma: bool,
    problem: BlockSparseProblem,
    queries: Tensor,
    cache: Tensor,
    groups: Tensor,
    slots: Tensor,
    lengths: Tensor,
    prompts: Tensor,
    num_decoding: int,
) -> Tensor:
    out = queries.new_empty(queries.shape)
    arguments = (queries, cache, groups, slots, lengths)
    if len(queries) - num_decoding < MIN_SHARING_TOKENS:
        return split_kv.attend_into(problem, out, *arguments)
    if num_decoding:
        split_kv.attend_into(problem, out[:num_decoding], *arguments)
    return attend_prompts(wgmma, problem, out, *arguments, prompts, num_decoding)


block_sparse_attention = functools.partial(_block_sparse_attention, True)
block_sparse_attention_by_warp = functools.partial(_block_sparse_attention, False)


def attend_prompts(
    wgmma: bool,
    problem: BlockSparseProblem,
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    groups: Tensor,
    slots: Tensor,
    lengths: Tensor,
    prompts: Tensor,
    num_decoding: int,
) -> Tensor:
    """Fills `out` for the tokens that do not decode."""
    device = problem.device
    tile = base_tile(problem.head_dim, problem.format, wgmma=wgmma)
    tile_tokens = tile.rows // problem.group
    num_tiles = count_tiles(len(queries) - num_decoding, len(prompts), tile_tokens)
    max_keys = _max_passes(problem, tile) * tile.keys
    counts, last_slots, visible = (
        queries.new_empty(num_tiles, width, dtype=torch.int32)
        for width in (1, max_keys // problem.ratio, max_keys // 32 * tile_tokens)
    )
    lists = (prompts, counts, last_slots, visible)
    unite, attend = _programs(problem, tile)
    launch_program(unite, (num_tiles,), device, groups, slots, lengths, *lists, out, len(prompts))
    launch_program(
        attend,
        persistent_grid(device, num_tiles * problem.kv_heads),
        device,
        aligned_contiguous(queries),
        out,
        cache,
        *lists,
        cache.stride(0) * cache.itemsize // 16,
        len(prompts),
        num_tiles,
    )
    return out
