# SPDX-License-Identifier: Apache-2.0
"""GQA prefill in a pipeline, on wgmma or on mma. The kernel is `gqa_prefill_wgmma.cu`."""

import functools
import math

from torch import Tensor

from hostler_kernels.ops.attention.gqa.prefill import prefill_grid
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.runtime.batch import COUNT, FIRST, PLAN_WIDTH, REQUEST, Batch
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import FORMAT_TYPES, Program, float_bits

_TILE_ROWS = 128
_HEAD_BYTES = 256


@functools.cache
def _program(problem: AttentionProblem, wgmma: bool) -> Program:
    return Program.pipelined(
        "ops/attention/gqa/gqa_prefill_wgmma.cu",
        stages=6,
        stage_bytes=(128 if wgmma else 64) * _HEAD_BYTES,  # for that many keys, or their values
        other_bytes=_TILE_ROWS * _HEAD_BYTES if wgmma else 0,  # for the queries
        wgmma=wgmma,
        Value=problem.dtype,
        Format=FORMAT_TYPES[problem.format.name if problem.format else "plain"],
        DIM=problem.head_dim,
        KV_HEADS=problem.kv_heads,
        GROUP=problem.group,
        PAGE_SIZE=problem.block_size,
        SCALE_BITS=float_bits(problem.scale / math.log(2)),
        PLAN_WIDTH=PLAN_WIDTH,
        REQUEST=REQUEST,
        FIRST=FIRST,
        COUNT=COUNT,
    )


def _prefill_attention(
    wgmma: bool,
    problem: AttentionProblem,
    queries: Tensor,
    out: Tensor,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
) -> None:
    grid = prefill_grid(problem, queries, batch, _TILE_ROWS)
    page_vecs = cache.stride(0) * cache.itemsize // 16
    launch_program(
        _program(problem, wgmma),
        grid,
        problem.device,
        queries,
        out,
        cache,
        batch.plan,
        batch.lengths,
        batch.block_table,
        page_vecs,
        batch.block_table.stride(0),
        batch.num_decodes,
        len(batch.plan),
    )


prefill_attention = functools.partial(_prefill_attention, True)
prefill_attention_by_warp = functools.partial(_prefill_attention, False)
