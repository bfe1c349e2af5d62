# SPDX-License-Identifier: Apache-2.0
"""GQA prefill in a pipeline, on wgmma or on mma. The kernel is `gqa_prefill_wgmma.cu`."""

import functools

from torch import Tensor

from hostler_kernels.ops.attention.gqa.pipeline_plan import (
    PipelineTile,
    base_tile,
    persistent_grid,
    pipeline_program,
)
from hostler_kernels.ops.attention.gqa.prefill import count_tiles
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.runtime.batch import Batch
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program
from hostler_kernels.runtime.rounding import next_power_of_two

_NARROW_WINDOW = 256


def _choose_tile(problem: AttentionProblem, num_tokens: int, wgmma: bool) -> PipelineTile:
    tile = base_tile(problem.head_dim, problem.format, wgmma=wgmma)
    if problem.head_dim > 64:
        return tile
    is_narrow = problem.window is not None and problem.window <= _NARROW_WINDOW
    if is_narrow:  # Fewer of a pass's scores are then masked.
        tile = tile._replace(keys=64)
    # A third consumer warpgroup hides more of the softmax, once there are jobs enough for such tall tiles.
    fills = next_power_of_two(num_tokens) * problem.heads > 2 * tile.rows * problem.device.num_sms
    if fills and not problem.format and (wgmma or is_narrow):
        return tile._replace(rows=192, producer_registers=32)
    return tile


@functools.cache
def _program(problem: AttentionProblem, tile: PipelineTile) -> Program:
    return pipeline_program(
        "ops/attention/gqa/gqa_prefill_wgmma.cu",
        tile,
        dtype=problem.dtype,
        format=problem.format,
        kv_heads=problem.kv_heads,
        group=problem.group,
        head_dim=problem.head_dim,
        block_size=problem.block_size,
        scale=problem.scale,
        WINDOW=problem.window or 0,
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
    tile = _choose_tile(problem, len(queries), wgmma)
    prompts = batch.plan[batch.num_decodes :]
    num_tiles = count_tiles(len(queries) - batch.num_decodes, len(prompts), tile.rows // problem.group)
    page_vecs = cache.stride(0) * cache.itemsize // 16
    launch_program(
        _program(problem, tile),
        persistent_grid(problem.device, num_tiles * problem.kv_heads),
        problem.device,
        queries,
        out,
        cache,
        prompts,
        batch.lengths[batch.num_decodes :],
        batch.block_table,
        sinks,
        page_vecs,
        batch.block_table.stride(0),
        len(prompts),
        num_tiles,
    )


prefill_attention = functools.partial(_prefill_attention, True)
prefill_attention_by_warp = functools.partial(_prefill_attention, False)
