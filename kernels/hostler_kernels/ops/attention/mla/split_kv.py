# SPDX-License-Identifier: Apache-2.0
"""Sparse MLA in Triton, for decode and prefill, on a grid of [tokens, tiles of heads, splits].

A program reads each entry of its split once, and uses it as both key and value. A few tokens are bound by the
latency of scattered reads, so their entries are split to fill the device. Many are bound by the tensor cores.

DeepSeek V4 also attends to a sliding window, which lies in the request's state ring, and to a sink.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.mla_triton import entry_constants, read_mla_entries
from hostler_kernels.ops.attention.mla.reference import MLAOutput, MLAProblem, SlidingWindow
from hostler_kernels.ops.attention.online_softmax import LOWEST_SCORE, online_softmax_step, start_from_sinks
from hostler_kernels.ops.attention.splits import Splits, store_split
from hostler_kernels.ops.state_ring.update import history_pointers
from hostler_kernels.runtime.cuda.program import aligned_contiguous
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two
from hostler_kernels.runtime.routes import Problem


@kernel()
def _sparse_mla(
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    new_entries: tl.tensor,
    ring: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    page_stride: tl.tensor,
    ring_stride: tl.tensor,
    WINDOW: tl.constexpr,
    RING_LENGTH: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    BY_HEAD: tl.constexpr,
    TOP_K: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SPLIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `partials`, [tokens, HEADS, splits, value size], and `lse`.

    With no WINDOW, the pointers from `new_entries` to `sinks` are None.
    With no TOP_K, `cache` and `slots` are.
    """
    token = tl.program_id(0).to(tl.int64)
    begin = tl.program_id(2) * SPLIT_SIZE
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    latent_dims = tl.arange(0, BLOCK_LATENT)[None, :]
    rope_dims = tl.arange(0, BLOCK_ROPE)[None, :]
    query_rows = heads.to(tl.int64) * tl.num_programs(0) + token if BY_HEAD else token * HEADS + heads
    query_ptrs = queries + query_rows[:, None] * (LATENT_DIM + ROPE_DIM)
    head_mask = heads < HEADS
    pdl_wait(PDL)
    q_latent = tl.load(query_ptrs + latent_dims, head_mask[:, None] & (latent_dims < LATENT_DIM), 0)
    q_rope = tl.load(query_ptrs + LATENT_DIM + rope_dims, head_mask[:, None] & (rope_dims < ROPE_DIM), 0)
    # A token's keys are its window, and then those that were chosen.
    end = tl.maximum(begin, tl.minimum(begin + SPLIT_SIZE, WINDOW))
    if TOP_K:
        token_slots = slots + token * TOP_K - WINDOW
        split_keys = begin + tl.arange(0, BLOCK_SPLIT)
        is_chosen = (split_keys >= WINDOW) & (split_keys < tl.minimum(begin + SPLIT_SIZE, WINDOW + TOP_K))
        end += tl.sum((tl.load(token_slots + split_keys, is_chosen, -1) >= 0).to(tl.int32))

    acc = tl.zeros([BLOCK_HEADS, BLOCK_LATENT], tl.float32)
    acc_rope = tl.zeros([BLOCK_HEADS, BLOCK_ROPE], tl.float32)
    row_max = tl.full([BLOCK_HEADS], LOWEST_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_HEADS], tl.float32)
    if WINDOW:  # the first split starts its softmax from the sink
        row_max, row_sum = start_from_sinks(sinks + heads, head_mask & (begin == 0))
    for tile_start in range(begin, end, BLOCK_KEYS):
        key_ids = tile_start + tl.arange(0, BLOCK_KEYS)
        mask = key_ids < end
        if TOP_K:
            slot = tl.load(token_slots + key_ids, mask & (key_ids >= WINDOW), 0).to(tl.int64)
            entry_ptrs = cache + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * ENTRY_WIDTH
        if WINDOW:
            window_ptrs, exists = history_pointers(
                new_entries,
                ring,
                requests,
                positions,
                before,
                ENTRY_WIDTH,
                ring_stride,
                token,
                key_ids,
                RING_LENGTH,
                ENTRY_WIDTH,
            )
            entry_ptrs = tl.where(key_ids < WINDOW, window_ptrs, entry_ptrs) if TOP_K else window_ptrs
            mask &= exists | (key_ids >= WINDOW)
        latent, rope = read_mla_entries(
            entry_ptrs,
            mask,
            FORMAT,
            LATENT_DIM,
            ROPE_DIM,
            SCALE_GROUP,
            SCALES_OFFSET,
            ROPE_OFFSET,
            BLOCK_LATENT,
            BLOCK_ROPE,
        )
        latent = latent.to(q_latent.dtype)
        rope = rope.to(q_latent.dtype)
        scores = tl.dot(q_latent, tl.trans(latent), input_precision="ieee")
        if ROPE_DIM:
            scores = tl.dot(q_rope, tl.trans(rope), scores, input_precision="ieee")
        scores = tl.where(mask[None, :], scores * SCALE, float("-inf"))
        probs, rescale, row_max, row_sum = online_softmax_step(scores, row_max, row_sum, SCALE=1.0)
        acc = tl.dot(probs.to(q_latent.dtype), latent, acc * rescale, input_precision="ieee")
        if WINDOW:
            acc_rope = tl.dot(probs.to(q_latent.dtype), rope, acc_rope * rescale, input_precision="ieee")

    result_ids = token * HEADS + heads
    OUT_DIM: tl.constexpr = LATENT_DIM + ROPE_DIM if WINDOW else LATENT_DIM
    store_split(partials, lse, result_ids, head_mask, acc, row_max, row_sum, 0, LATENT_DIM, OUT_DIM)
    if WINDOW:
        store_split(
            partials, None, result_ids, head_mask, acc_rope, row_max, row_sum, LATENT_DIM, ROPE_DIM, OUT_DIM
        )


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def choose_tile(problem: Problem, num_tokens: int, rows: int) -> _Tile:
    """`rows` is the number of queries that can share a read of an entry."""
    is_large = problem.device.has_large_shared_memory
    is_16_bits = problem.dtype.itemsize == 2
    if num_tokens > 32 and rows >= 32 and is_large and is_16_bits:
        if rows >= 64 and problem.device.capability == 90:  # For sm_100, Triton takes 345 KiB for this tile.
            return _Tile(rows=64, keys=64, warps=8, stages=2)
        return _Tile(rows=32, keys=32, warps=4, stages=2)
    return _Tile(rows=16, keys=32 if is_16_bits else 16, warps=4, stages=3 if is_large else 1)


def in_kernel_order(problem: MLAProblem, queries: Tensor) -> Tensor:
    """Under DCP the kernels read [heads, tokens, size], as an all-gather leaves the ranks' heads."""
    return aligned_contiguous(queries.transpose(0, 1) if problem.returns_lse else queries)


def with_merged_lse(splits: Splits, is_wanted: bool) -> tuple[Splits, Tensor | None]:
    lse = splits.out.new_empty(splits.out.shape[:2], dtype=torch.float32) if is_wanted else None
    if splits.num_splits == 1:  # nothing is merged, so the kernel itself writes the LSE
        splits = splits._replace(lse=lse)
    return splits, lse


def sparse_mla(
    problem: MLAProblem,
    queries: Tensor,
    cache: Tensor | None,
    slots: Tensor | None,
    window: SlidingWindow | None = None,
) -> MLAOutput:
    tile = choose_tile(problem, len(queries), problem.heads)
    head_tiles = ceil_div(problem.heads, tile.rows)
    out = queries.new_empty(len(queries), problem.heads, problem.value_size)
    splits = Splits.plan(
        problem.device, out, programs_per_token=head_tiles, num_keys=problem.window + problem.top_k
    )
    splits, lse = with_merged_lse(splits, problem.returns_lse)
    launch(
        _sparse_mla,
        (len(queries), head_tiles, splits.num_splits),
        problem.device,
        in_kernel_order(problem, queries),
        cache,
        slots,
        new_entries=window.new_entries if window else None,
        ring=window.ring if window else None,
        requests=window.metadata.requests if window else None,
        positions=window.metadata.positions if window else None,
        before=window.metadata.before if window else None,
        sinks=window.sinks if window else None,
        partials=splits.partials,
        lse=splits.lse,
        page_stride=0 if cache is None else cache.stride(0),
        ring_stride=window.ring.stride(0) if window else 0,
        WINDOW=problem.window,
        RING_LENGTH=problem.ring_length,
        SCALE=problem.scale / math.log(2),
        HEADS=problem.heads,
        BY_HEAD=problem.returns_lse,
        TOP_K=problem.top_k,
        SPLIT_SIZE=splits.size,
        PAGE_SIZE=problem.page_size,
        **entry_constants(problem.entry),
        BLOCK_HEADS=tile.rows,
        BLOCK_KEYS=tile.keys,
        BLOCK_SPLIT=next_power_of_two(splits.size),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return MLAOutput(splits.merge(problem.device, lse), lse)
