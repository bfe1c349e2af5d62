# SPDX-License-Identifier: Apache-2.0
"""GQA decode over a quantized cache, by split-KV. The kernel is `gqa_decode_quantized.cu`."""

import functools
import math

from torch import Tensor

from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.attention.gqa.split_kv import KeySplits
from hostler_kernels.runtime.batch import PLAN_WIDTH, REQUEST, Batch
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import FORMAT_TYPES, Program, aligned_contiguous, float_bits

_WARPS = 4
_TILE_KEYS = 16
_TILES_AHEAD = 2  # of each warp, on their way into the L2 cache


@functools.cache
def _program(problem: AttentionProblem, writes: bool) -> Program:
    assert problem.format
    return Program.of(
        "ops/attention/gqa/gqa_decode_quantized.cu",
        32 * _WARPS,
        Value=problem.dtype,
        Format=FORMAT_TYPES[problem.format.name],
        KV_HEADS=problem.kv_heads,
        GROUP=problem.group,
        DIM=problem.head_dim,
        PAGE_SIZE=problem.block_size,
        WINDOW=problem.window or 0,
        SCALE_BITS=float_bits(problem.scale / math.log(2)),
        WRITES=writes,
        TILES_AHEAD=_TILES_AHEAD,
        PLAN_WIDTH=PLAN_WIDTH,
        REQUEST=REQUEST,
    )


def decode_attention(
    problem: AttentionProblem, queries: Tensor, out: Tensor, cache: Tensor, batch: Batch, sinks: Tensor | None
) -> None:
    _attend(problem, queries, out, cache, batch, sinks, None)


def write_and_decode(
    problem: AttentionProblem,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    entries: Tensor,
) -> None:
    _attend(problem, queries, out, cache, batch, sinks, aligned_contiguous(entries))


def _attend(
    problem: AttentionProblem,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    entries: Tensor | None,
) -> None:
    splits = KeySplits.of(problem, queries, batch, _TILE_KEYS)
    launch_program(
        _program(problem, writes=entries is not None),
        (problem.kv_heads, len(queries), splits.num_splits),
        problem.device,
        aligned_contiguous(queries),
        cache,
        batch.plan,
        batch.lengths,
        batch.block_table,
        sinks,
        splits.partials,
        splits.lse,
        cache.stride(0),
        batch.block_table.stride(0),
        splits.by_length.min_size,
        entries,
        batch.slots,
    )
    splits.merge(problem, out)
