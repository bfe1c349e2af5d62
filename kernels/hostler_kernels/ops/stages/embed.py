# SPDX-License-Identifier: Apache-2.0
"""A model's start in Triton: each token's embedding, and its empty residual. Bound by the launch."""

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
    residual: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    pdl_wait(PDL)
    row = tl.load(table + tl.load(ids + token).to(tl.int64) * WIDTH + columns, mask)
    tl.store(residual + token * WIDTH + columns, tl.zeros([BLOCK], row.dtype), mask)
    tl.store(rows + token * WIDTH + columns, row, mask)


def embed(problem: EmbedProblem, ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    residual = table.new_empty(len(ids), problem.width)
    rows = table.new_empty(len(ids), problem.width)
    grid = (len(ids), ceil_div(problem.width, _BLOCK))
    launch(_embed, grid, problem.device, ids, table, residual, rows, WIDTH=problem.width, BLOCK=_BLOCK)
    return residual, rows
