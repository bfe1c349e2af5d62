# SPDX-License-Identifier: Apache-2.0
"""GQA decode with drafts in Triton, on a grid of [KV heads, tokens, splits]. Bound by memory.

Each token is a chunk of its own, and a request's are neighbours. A program's rows are one KV head's queries
for several of those, which then share each read of the cache. The first of them does the work, and the
others' programs leave at once. The device sizes the splits from the lengths, so a graph can hold the grid.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.gqa.paged_loop import attend_pages, shape_constants
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.attention.merge import split_keys
from hostler_kernels.ops.attention.online_softmax import LOWEST_SCORE, start_from_sinks
from hostler_kernels.ops.attention.splits import Splits, store_split
from hostler_kernels.runtime.batch import REQUEST, Batch
from hostler_kernels.runtime.batch_triton import PLAN_STRIDE
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

_REQUEST = tl.constexpr(REQUEST)
_MIN_SPLIT_SIZE = tl.constexpr(64)
_USUAL_TOKENS = 4  # of one request; the host sizes the grid for this many


@kernel()
def _count_neighbours(plan: tl.tensor, tokens: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Returns how many of these tokens are the request's. Padding has no neighbours."""
    exists = (tokens >= 0) & (tokens < tl.num_programs(1)) & (request >= 0)
    requests = tl.load(plan + tokens * PLAN_STRIDE + _REQUEST, exists, -2)
    return tl.sum((requests == request).to(tl.int32))


@kernel("table_stride")
def _attend_drafts(
    queries: tl.tensor,
    cache: tl.tensor,
    plan: tl.tensor,
    lengths: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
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
    BLOCK_DRAFTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills every split of `partials`, [tokens, heads, splits, DIM], and of `lse`."""
    kv_head = tl.program_id(0)
    token = tl.program_id(1)
    split = tl.program_id(2)
    distances = 1 + tl.arange(0, BLOCK_DRAFTS)
    pdl_wait(PDL)
    request = tl.load(plan + token * PLAN_STRIDE + _REQUEST)
    if _count_neighbours(plan, token - distances, request) % TILE_TOKENS != 0:
        return
    count = tl.minimum(1 + _count_neighbours(plan, token + distances, request), TILE_TOKENS)
    first_length = tl.load(lengths + token)
    last_length = first_length + count - 1
    origin, size = split_keys(
        first_length, last_length, tl.num_programs(2), WINDOW, _MIN_SPLIT_SIZE, BLOCK_KEYS
    )
    begin = origin + split * size

    tile_rows = tl.arange(0, BLOCK_ROWS)
    ahead = tile_rows // GROUP
    is_real = ahead < count
    own_heads = kv_head * GROUP + tile_rows % GROUP
    heads = (token + ahead) * KV_HEADS * GROUP + own_heads
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    row_max = tl.full([BLOCK_ROWS], LOWEST_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # they count once, in the first split
        row_max, row_sum = start_from_sinks(sinks + own_heads, is_real & (split == 0))
    acc, row_max, row_sum = attend_pages(
        acc, row_max, row_sum,
        tl.load(queries + heads[:, None] * DIM + dims, is_real[:, None] & (dims < DIM), 0),
        first_length - 1 + tl.minimum(ahead, count - 1),
        cache + kv_head * PAGE_SIZE * ENTRY_WIDTH,
        block_table + tl.maximum(request, 0).to(tl.int64) * table_stride,
        page_stride, begin, tl.minimum(begin + size, last_length),
        False, SCALE, WINDOW, KV_HEADS, DIM, PAGE_SIZE, FORMAT, ENTRY_WIDTH, BLOCK_DIM, BLOCK_KEYS,
    )  # fmt: skip
    store_split(partials, lse, heads, is_real, acc, row_max, row_sum, 0, DIM, DIM)


def decode_attention(
    problem: AttentionProblem, queries: Tensor, out: Tensor, cache: Tensor, batch: Batch, sinks: Tensor | None
) -> None:
    num_tokens = queries.shape[0]
    tile_tokens = problem.tokens_sharing_keys
    block_rows = max(16, next_power_of_two(tile_tokens * problem.group))
    programs = max(1, next_power_of_two(num_tokens) // min(tile_tokens, _USUAL_TOKENS)) * problem.kv_heads
    splits = Splits.into(out, min(32, max(2, 2 * problem.device.num_sms // programs)))
    launch(
        _attend_drafts,
        (problem.kv_heads, num_tokens, splits.num_splits),
        problem.device,
        queries,
        cache,
        plan=batch.plan,
        lengths=batch.lengths,
        block_table=batch.block_table,
        sinks=sinks,
        partials=splits.partials,
        lse=splits.lse,
        page_stride=cache.stride(0),
        table_stride=batch.block_table.stride(0),
        **shape_constants(problem),
        BLOCK_ROWS=block_rows,
        BLOCK_DRAFTS=next_power_of_two(1 + problem.draft_depth),
        TILE_TOKENS=tile_tokens,
        BLOCK_KEYS=32,
        num_warps=2 if block_rows == 16 else 4,
        num_stages=5 if problem.head_dim * problem.dtype.itemsize <= 256 else 3,
    )
    splits.merge(problem.device)
