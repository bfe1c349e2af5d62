# SPDX-License-Identifier: Apache-2.0
"""MLA in a pipeline, on wgmma or on mma. The kernels are `mla_wgmma.cu` and `dense_mla_wgmma.cu`."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from hostler_kernels.ops.attention.mla.dense import plan_grid
from hostler_kernels.ops.attention.mla.reference import (
    MMA_HEADS,
    WGMMA_HEADS,
    DenseMLAProblem,
    MLAOutput,
    MLAProblem,
    PagedContext,
    SlidingWindow,
)
from hostler_kernels.ops.attention.mla.split_kv import in_kernel_order, with_merged_lse
from hostler_kernels.ops.attention.splits import Splits
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import (
    FORMAT_TYPES,
    Constant,
    Program,
    aligned_contiguous,
    float_bits,
)
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_MAX_SPLITS = 32
_MAX_SHARED_SPLITS = 16  # Under DCP most of a token's entries lie on other ranks.


def entry_constants(problem: MLAProblem | DenseMLAProblem, out_dtype: torch.dtype) -> dict[str, Constant]:
    """The constants of a kernel whose entries have a latent of 512."""
    entry = problem.entry
    return {
        "Value": problem.dtype,
        "Output": out_dtype,
        "Format": FORMAT_TYPES[entry.format or "plain"],
        "SCALES_OFFSET": entry.layout.scales_offset,
        "ROPE_OFFSET": entry.layout.rope_offset,
        "ROPE_PANELS": entry.rope_dim // 64,
        "ENTRY_VECS": entry.width // (16 if entry.format else 8),
        "PAGE_SIZE": problem.page_size,
        "HEADS": problem.heads,
        "SCALE_BITS": float_bits(problem.scale / math.log(2)),
    }


def _stage_keys(rows: int) -> int:
    return 64 if rows == WGMMA_HEADS else 32


@functools.cache
def _program(
    name: str, problem: MLAProblem | DenseMLAProblem, out_dtype: torch.dtype, rows: int, **constants: int
) -> Program:
    wgmma = rows == WGMMA_HEADS
    stage_bytes = _stage_keys(rows) * problem.entry.size * 2  # dequantized to 16 bits
    return Program.pipelined(
        f"ops/attention/mla/{name}.cu",
        stages=2,
        stage_bytes=stage_bytes,
        other_bytes=stage_bytes if wgmma else 0,  # for the queries
        wgmma=wgmma,
        ROWS=rows,
        **entry_constants(problem, out_dtype),
        **constants,
    )


def _count_splits(problem: MLAProblem, num_tokens: int, rows: int, keys: int) -> int:
    """A power of two that gives an SM at most one thread block, whose tile is `rows` x `keys`."""
    programs = next_power_of_two(num_tokens) * (problem.heads // rows)
    most = min(_MAX_SHARED_SPLITS if problem.returns_lse else _MAX_SPLITS, ceil_div(problem.top_k, keys))
    return 1 << max(1, min(most, problem.device.num_sms // programs)).bit_length() - 1


def launch_sparse(
    program: Callable[[torch.dtype], Program],
    problem: MLAProblem,
    queries: Tensor,
    cache: Tensor | None,
    slots: Tensor | None,
    *,
    rows: int,
    keys: int,
) -> MLAOutput:
    """Launches a kernel that sizes its own splits, and merges them. `program` gets the results' type."""
    assert cache is not None  # the contract admits no window, so there is a cache
    out = queries.new_empty(len(queries), problem.heads, problem.value_size)
    splits = Splits.into(out, _count_splits(problem, len(queries), rows, keys))
    splits, lse = with_merged_lse(splits, problem.returns_lse)
    launch_program(
        program(splits.partials.dtype),
        (len(queries), problem.heads // rows, splits.num_splits),
        problem.device,
        in_kernel_order(problem, queries),
        cache,
        slots,
        splits.partials,
        splits.lse,
        cache.stride(0) * cache.itemsize // 16,
    )
    return MLAOutput(splits.merge(problem.device, lse), lse)


def _sparse_mla(
    wgmma: bool,
    problem: MLAProblem,
    queries: Tensor,
    cache: Tensor | None,
    slots: Tensor | None,
    window: SlidingWindow | None = None,
) -> MLAOutput:
    fills_device = next_power_of_two(len(queries)) * (problem.heads // MMA_HEADS) > problem.device.num_sms
    rows = WGMMA_HEADS if wgmma else math.gcd(problem.heads, 2 * MMA_HEADS) if fills_device else MMA_HEADS

    def program(out_dtype: torch.dtype) -> Program:
        return _program(
            "mla_wgmma", problem, out_dtype, rows, TOP_K=problem.top_k, BY_HEAD=problem.returns_lse
        )

    return launch_sparse(program, problem, queries, cache, slots, rows=rows, keys=_stage_keys(rows))


def _dense_mla(
    wgmma: bool, problem: DenseMLAProblem, queries: Tensor, cache: Tensor, context: PagedContext
) -> MLAOutput:
    is_narrow = problem.decodes and problem.heads <= MMA_HEADS
    rows = WGMMA_HEADS if wgmma else MMA_HEADS if is_narrow else 2 * MMA_HEADS
    grid, splits, lse = plan_grid(problem, queries, rows)
    launch_program(
        _program("dense_mla_wgmma", problem, splits.partials.dtype, rows),
        grid,
        problem.device,
        aligned_contiguous(queries),
        cache,
        *context,
        splits.partials,
        splits.lse,
        cache.stride(0) * cache.itemsize // 16,
        context.block_table.stride(0),
    )
    return MLAOutput(splits.merge(problem.device, lse), lse)


sparse_mla = functools.partial(_sparse_mla, True)
sparse_mla_by_warp = functools.partial(_sparse_mla, False)
dense_mla = functools.partial(_dense_mla, True)
dense_mla_by_warp = functools.partial(_dense_mla, False)
