# SPDX-License-Identifier: Apache-2.0
"""Block-sparse GQA in Triton, on a grid of [tokens, KV heads, splits]. Bound by scattered reads.

A program takes the GROUP heads of a token that share a KV head, over one split of its keys. The device sizes
the splits, so that a short sequence has as many at work as a long one.
"""

import math

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.kv_triton import read_kv
from hostler_kernels.ops.attention.block_sparse.reference import BlockSparseProblem
from hostler_kernels.ops.attention.online_softmax import LOWEST_SCORE, online_softmax_step
from hostler_kernels.ops.attention.splits import Splits, store_split
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


@kernel()
def _block_sparse_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    groups: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    page_stride: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    tile_rows = tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    heads = (token * KV_HEADS + kv_head) * GROUP + tile_rows
    pdl_wait(PDL)
    query = tl.load(queries + heads[:, None] * DIM + dims, (tile_rows < GROUP)[:, None] & (dims < DIM), 0)
    length = tl.load(lengths + token)
    open_group = tl.load(slots + token) // RATIO
    num_keys = (1 + tl.minimum(length // RATIO, TOP_K)) * RATIO
    split_size = tl.cdiv(num_keys, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    begin = tl.program_id(2) * split_size
    end = tl.minimum(begin + split_size, num_keys)

    acc = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    row_max = tl.full([BLOCK_HEADS], LOWEST_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_HEADS], tl.float32)
    for tile_start in range(begin, end, BLOCK_KEYS):
        key_ids = tile_start + tl.arange(0, BLOCK_KEYS)  # the open group comes first
        group = tl.load(
            groups + token * TOP_K + key_ids // RATIO - 1, (key_ids >= RATIO) & (key_ids < end), -1
        )
        mask = (group >= 0) | (key_ids < length % RATIO)
        slot = tl.where(mask, tl.where(key_ids < RATIO, open_group, group) * RATIO + key_ids % RATIO, 0).to(
            tl.int64
        )
        page_ptrs = cache + slot // PAGE_SIZE * page_stride + kv_head * PAGE_SIZE * ENTRY_WIDTH
        page_offsets = slot % PAGE_SIZE
        keys = read_kv(page_ptrs, page_offsets, mask, FORMAT, DIM, PAGE_SIZE, BLOCK_DIM).to(query.dtype)
        values = read_kv(
            page_ptrs + KV_HEADS * PAGE_SIZE * ENTRY_WIDTH,
            page_offsets,
            mask,
            FORMAT,
            DIM,
            PAGE_SIZE,
            BLOCK_DIM,
        )
        scores = tl.where(
            mask[None, :], tl.dot(query, tl.trans(keys), input_precision="ieee") * SCALE, float("-inf")
        )
        probs, rescale, row_max, row_sum = online_softmax_step(scores, row_max, row_sum, SCALE=1.0)
        acc = tl.dot(probs.to(query.dtype), values.to(query.dtype), acc * rescale, input_precision="ieee")
    store_split(partials, lse, heads, tile_rows < GROUP, acc, row_max, row_sum, 0, DIM, DIM)


def block_sparse_attention(
    problem: BlockSparseProblem,
    queries: Tensor,
    cache: Tensor,
    groups: Tensor,
    slots: Tensor,
    lengths: Tensor,
    prompts: Tensor,
    num_decoding: int,
) -> Tensor:
    return attend_into(problem, queries.new_empty(queries.shape), queries, cache, groups, slots, lengths)


def attend_into(
    problem: BlockSparseProblem,
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    groups: Tensor,
    slots: Tensor,
    lengths: Tensor,
) -> Tensor:
    """Serves as many of the leading tokens as `out` has."""
    device = problem.device
    splits = Splits.plan(
        device, out, programs_per_token=problem.kv_heads, num_keys=(1 + problem.top_k) * problem.ratio
    )
    is_wide = problem.head_dim > 256  # Such heads need half the keys in a tile, and twice the warps.
    deep_stages = 5 if len(out) <= 16 and not is_wide else 3  # Few programs leave room for a second tile.
    launch(
        _block_sparse_attention,
        (len(out), problem.kv_heads, splits.num_splits),
        device,
        queries,
        cache,
        groups,
        slots,
        lengths,
        partials=splits.partials,
        lse=splits.lse,
        page_stride=cache.stride(0),
        SCALE=problem.head_dim**-0.5 / math.log(2),
        KV_HEADS=problem.kv_heads,
        GROUP=problem.group,
        DIM=problem.head_dim,
        PAGE_SIZE=problem.block_size,
        FORMAT=problem.format.name if problem.format else None,
        ENTRY_WIDTH=cache.shape[-1],
        RATIO=problem.ratio,
        TOP_K=problem.top_k,
        BLOCK_DIM=next_power_of_two(problem.head_dim),
        BLOCK_HEADS=max(16, next_power_of_two(problem.group)),
        BLOCK_KEYS=16 if is_wide else 32,
        num_warps=8 if is_wide else 4,
        num_stages=deep_stages if device.has_large_shared_memory and problem.dtype.itemsize == 2 else 1,
    )
    return splits.merge(device)
