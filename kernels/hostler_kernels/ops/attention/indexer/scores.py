# SPDX-License-Identifier: Apache-2.0
"""The indexer's scores in Triton, on a grid of [tiles of tokens, splits].

A program visits each request among its tokens in turn, and the splits take that request's tiles of keys by
turns. One token is bound by reading its keys.
Neighbours in a prompt share their keys, and are bound by the tensor cores.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.kv_triton import read_kv
from hostler_kernels.ops.attention.indexer.reference import ScoringProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_TILE_ROWS = 128  # tokens times heads, in a tile of several tokens
_MAX_UNSHARED_TOKENS = 64  # so few tokens mostly belong to different requests


@kernel("weights", "out_stride", "table_stride", "weight_stride", "num_tokens")
def _index_scores(
    queries: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    requests: tl.tensor,
    visible: tl.tensor,
    page_stride: tl.tensor,
    out_stride: tl.tensor,
    table_stride: tl.tensor,
    weight_stride: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS
    tile_rows = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    tokens = first_token + tl.arange(0, BLOCK_TOKENS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    heads = (first_token + tile_rows // BLOCK_HEADS) * HEADS + tile_rows % BLOCK_HEADS
    head_mask = (tile_rows % BLOCK_HEADS < HEADS) & (first_token + tile_rows // BLOCK_HEADS < num_tokens)
    pdl_wait(PDL)
    lengths = tl.load(visible + tokens, tokens < num_tokens, 0)
    pending = tl.load(requests + tokens, tokens < num_tokens, -1)
    query = tl.load(queries + heads[:, None] * DIM + dims, head_mask[:, None] & (dims < DIM), 0)
    weight_ptrs = weights + (first_token + tile_rows // BLOCK_HEADS) * weight_stride + tile_rows % BLOCK_HEADS
    weight = tl.load(weight_ptrs, head_mask, 0).to(tl.float32)
    request = tl.max(pending)
    while request >= 0:
        request_lengths = tl.where(pending == request, lengths, 0)
        blocks = block_table + request.to(tl.int64) * table_stride
        length = tl.max(request_lengths)
        for tile_start in range(tl.program_id(1) * BLOCK_KEYS, length, tl.num_programs(1) * BLOCK_KEYS):
            key_ids = tile_start + tl.arange(0, BLOCK_KEYS)
            page_ptrs = (
                cache + tl.load(blocks + key_ids // PAGE_SIZE, key_ids < length, 0).to(tl.int64) * page_stride
            )
            keys = read_kv(
                page_ptrs, key_ids % PAGE_SIZE, key_ids < length, FORMAT, DIM, PAGE_SIZE, BLOCK_DIM
            ).to(query.dtype)
            products = tl.maximum(tl.dot(keys, tl.trans(query), input_precision="ieee"), 0) * weight[None, :]
            scores = tl.sum(tl.reshape(products, [BLOCK_KEYS, BLOCK_TOKENS, BLOCK_HEADS]), 2)
            tl.store(
                out + tokens[None, :] * out_stride + key_ids[:, None],
                scores,
                key_ids[:, None] < request_lengths[None, :],
            )
        pending = tl.where(pending == request, -1, pending)
        request = tl.max(pending)


def index_scores(
    problem: ScoringProblem,
    queries: Tensor,
    weights: Tensor,
    out: Tensor,
    cache: Tensor,
    block_table: Tensor,
    requests: Tensor,
    visible: Tensor,
) -> None:
    device = problem.device
    num_tokens = len(queries)
    heads = next_power_of_two(problem.heads)
    shares_keys = num_tokens > _MAX_UNSHARED_TOKENS and problem.dtype.itemsize == 2
    tile_tokens = max(1, _TILE_ROWS // heads) if shares_keys else 1
    num_tiles = ceil_div(num_tokens, tile_tokens)
    num_splits = 2 if device.interpreted else ceil_div(4 * device.num_sms, num_tiles)
    launch(
        _index_scores,
        (num_tiles, num_splits),
        device,
        queries,
        weights,
        out,
        cache,
        block_table,
        requests,
        visible,
        page_stride=cache.stride(0),
        out_stride=out.stride(0),
        table_stride=block_table.stride(0),
        weight_stride=weights.stride(0),
        num_tokens=num_tokens,
        HEADS=problem.heads,
        DIM=problem.head_dim,
        PAGE_SIZE=problem.page_size,
        FORMAT=problem.format.name if problem.format else None,
        BLOCK_TOKENS=tile_tokens,
        BLOCK_HEADS=max(16 // tile_tokens, heads),
        BLOCK_DIM=max(16, next_power_of_two(problem.head_dim)),
        BLOCK_KEYS=64,
    )
