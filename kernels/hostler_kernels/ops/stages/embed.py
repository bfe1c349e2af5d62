# SPDX-License-Identifier: Apache-2.0
"""Rows of a table in Triton, such as a token's embedding beside its empty residual. Bound by the launch."""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.stages.reference import EmbedProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div

_BLOCK = 1024


@kernel("ids")
def _embed(
    ids: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor | None,
    residual: tl.tensor | None,
    rows: tl.tensor,
    table_stride: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST_ID: tl.constexpr,
    NUM_IDS: tl.constexpr,
    COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """NUM_IDS is None if the table has every id."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    pdl_wait(PDL)
    index = tl.load(ids + token).to(tl.int64) - FIRST_ID
    has_row = mask
    if NUM_IDS is not None:
        has_row &= (index >= 0) & (index < NUM_IDS)
    if positions is not None:
        has_row &= tl.load(positions + token) > 0
    row = tl.load(table + index * table_stride + columns, has_row, 0)
    if residual is not None:
        tl.store(residual + token * WIDTH + columns, tl.zeros([BLOCK], row.dtype), mask)
    for copy in tl.static_range(COPIES):
        tl.store(rows + (token * COPIES + copy) * WIDTH + columns, row, mask)


def embed(
    problem: EmbedProblem, ids: Tensor, table: Tensor, positions: Tensor | None = None
) -> tuple[Tensor | None, Tensor]:
    residual = table.new_empty(len(ids), problem.width) if problem.with_zeros else None
    dtype = torch.int32 if problem.holds_ids else table.dtype
    rows = table.new_empty(len(ids), problem.copies * problem.width, dtype=dtype)
    launch(
        _embed,
        (len(ids), ceil_div(problem.width, _BLOCK)),
        problem.device,
        ids,
        table,
        positions,
        residual,
        rows,
        table_stride=table.stride(0),
        WIDTH=problem.width,
        FIRST_ID=problem.shard.start if problem.shard else 0,
        NUM_IDS=len(problem.shard) if problem.shard else None,
        COPIES=problem.copies,
        BLOCK=_BLOCK,
    )
    return residual, rows
