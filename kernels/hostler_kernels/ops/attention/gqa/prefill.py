# SPDX-License-Identifier: Apache-2.0
"""GQA prefill in Triton, in the manner of FlashAttention. Bound by the tensor cores.

A program takes one tile of a chunk's tokens and one KV head, and finds its chunk in the plan by itself.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.gqa.paged_loop import attend_pages, shape_constants
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.attention.online_softmax import LOWEST_SCORE, start_from_sinks
from hostler_kernels.runtime.batch import Batch
from hostler_kernels.runtime.batch_triton import read_chunk, read_firsts
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _choose_tile(problem: AttentionProblem, num_tokens: int) -> _Tile:
    """Triton spends half of the stages on the block table, so five keep two tiles of keys in flight."""
    if problem.head_dim > 256:  # More rows would not leave their sums in registers.
        keys = 32 if problem.dtype.itemsize == 2 and not problem.format else 16
        return _Tile(rows=32, keys=keys, warps=8, stages=1)
    if problem.head_dim > 128 or problem.dtype.itemsize > 2:
        return _Tile(rows=64, keys=32, warps=4, stages=1)
    if not problem.device.has_large_shared_memory:
        return _Tile(rows=64, keys=64, warps=4, stages=3)
    if problem.format:  # Each tile of queries dequantizes the keys again, so tall ones pay sooner.
        if num_tokens <= 1024:
            return _Tile(rows=64, keys=64, warps=4, stages=3)
        # Four warps are faster, but their registers do not hold the sums of a larger head.
        return _Tile(rows=128, keys=64, warps=4 if problem.head_dim <= 64 else 8, stages=5)
    # Tall tiles read the keys less often, but need many tokens to fill the device.
    return (
        _Tile(rows=256, keys=64, warps=16, stages=5)
        if num_tokens > 4096
        else _Tile(rows=64, keys=64, warps=4, stages=5)
    )


@kernel("table_stride", "num_decodes", "num_chunks")
def _prefill(
    queries: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    plan: tl.tensor,
    lengths: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    num_decodes: tl.tensor,
    num_chunks: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = BLOCK_ROWS // GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    # Late tiles see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    pdl_wait(PDL)

    # Each chunk's tiles start one later than its tokens alone would say, which leaves room for ragged ends.
    prompt_ids = tl.arange(0, BLOCK_CHUNKS)
    is_prompt = num_decodes + prompt_ids < num_chunks
    first_tiles = (
        read_firsts(plan, num_decodes + prompt_ids, is_prompt) - num_decodes
    ) // TOKENS + prompt_ids
    index = tl.sum((is_prompt & (first_tiles <= tile)).to(tl.int32)) - 1
    request, first, count = read_chunk(plan, num_decodes + index)
    skipped = (tile - (first - num_decodes) // TOKENS - index) * TOKENS
    length = tl.load(lengths + num_decodes + index)
    if (skipped >= count) | (length == 0):  # padding has no length
        return

    first_position = length - count + skipped
    end = tl.minimum(first_position + TOKENS, length)
    tile_rows = tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    positions = first_position + tile_rows // GROUP
    heads = (
        (first + skipped + tile_rows // GROUP).to(tl.int64) * KV_HEADS + kv_head
    ) * GROUP + tile_rows % GROUP
    mask = (positions < end)[:, None] & (dims < DIM)
    query = tl.load(queries + heads[:, None] * DIM + dims, mask, 0)

    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    row_max = tl.full([BLOCK_ROWS], LOWEST_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:
        row_max, row_sum = start_from_sinks(sinks + kv_head * GROUP + tile_rows % GROUP, positions < end)
    head_cache = cache + kv_head * PAGE_SIZE * ENTRY_WIDTH
    blocks = block_table + request * table_stride
    if WINDOW is None:
        masked_from = (first_position + 1) // BLOCK_KEYS * BLOCK_KEYS
        acc, row_max, row_sum = attend_pages(
            acc, row_max, row_sum, query, positions, head_cache, blocks, page_stride, 0, masked_from,
            True, SCALE, WINDOW, KV_HEADS, DIM, PAGE_SIZE, FORMAT, ENTRY_WIDTH, BLOCK_DIM, BLOCK_KEYS,
        )  # fmt: skip
    else:
        masked_from = tl.maximum(first_position + 1 - WINDOW, 0) // BLOCK_KEYS * BLOCK_KEYS
    acc, row_max, row_sum = attend_pages(
        acc, row_max, row_sum, query, positions, head_cache, blocks, page_stride, masked_from, end,
        False, SCALE, WINDOW, KV_HEADS, DIM, PAGE_SIZE, FORMAT, ENTRY_WIDTH, BLOCK_DIM, BLOCK_KEYS,
    )  # fmt: skip
    tl.store(out + heads[:, None] * DIM + dims, acc / tl.where(row_sum == 0, 1, row_sum)[:, None], mask)


def count_tiles(num_tokens: int, num_prompts: int, tile_tokens: int) -> int:
    """Counts the tiles of a step's prefill chunks, with a spare one for each chunk's ragged end."""
    return num_tokens // tile_tokens + num_prompts


def prefill_attention(
    problem: AttentionProblem, queries: Tensor, out: Tensor, cache: Tensor, batch: Batch, sinks: Tensor | None
) -> None:
    tile = _choose_tile(problem, queries.shape[0])
    num_chunks = batch.plan.shape[0]
    num_tiles = count_tiles(
        len(queries) - batch.num_decodes, num_chunks - batch.num_decodes, tile.rows // problem.group
    )
    launch(
        _prefill,
        (num_tiles * problem.kv_heads,),
        problem.device,
        queries,
        out,
        cache,
        plan=batch.plan,
        lengths=batch.lengths,
        block_table=batch.block_table,
        sinks=sinks,
        page_stride=cache.stride(0),
        table_stride=batch.block_table.stride(0),
        num_decodes=batch.num_decodes,
        num_chunks=num_chunks,
        **shape_constants(problem),
        BLOCK_ROWS=tile.rows,
        BLOCK_KEYS=tile.keys,
        BLOCK_CHUNKS=next_power_of_two(problem.max_chunks),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
