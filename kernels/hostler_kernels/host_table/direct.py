# SPDX-License-Identifier: Apache-2.0
"""One warp reads one row over the host link, so a graph needs no word from the host. Bound by latency."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.host_table import TableProblem
from hostler_kernels.jit import await_inputs, kernel, launch, next_power_of_two


@kernel()
def _read(
    ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    row = tl.load(table + tl.load(ids + place) * WIDTH + columns, columns < WIDTH)
    tl.store(out + place * WIDTH + columns, row, columns < WIDTH)


def read(problem: TableProblem, ids: Tensor, table: Tensor) -> Tensor:
    out = ids.new_empty(*ids.shape, problem.width, dtype=problem.dtype)
    sizes = {"WIDTH": problem.width, "BLOCK": next_power_of_two(problem.width)}
    launch(_read, (ids.numel(),), problem.device, ids, table, out, **sizes, num_warps=1)
    return out
