# SPDX-License-Identifier: Apache-2.0
"""The lookup in Triton. One warp reads one row from host memory, so a CUDA graph can hold it.

Bound by the latency of the link to the host.
"""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.scaled_triton import decode_top_code
from hostler_kernels.ops.host_table.reference import HostTableProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two


@kernel()
def _lookup_rows(
    ids: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor | None,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    pdl_wait(PDL)
    row = tl.load(table + tl.load(ids + index) * WIDTH + columns, columns < WIDTH)
    if row.dtype == tl.uint8:
        row = decode_top_code(row.to(tl.int32) << 8, 8)
    if scale is not None:
        row = row.to(tl.float32) * tl.load(scale)
    tl.store(out + index * WIDTH + columns, row, columns < WIDTH)


def lookup_rows(problem: HostTableProblem, ids: Tensor, table: Tensor, scale: Tensor | None = None) -> Tensor:
    out = ids.new_empty(*ids.shape, problem.width, dtype=problem.dtype)
    sizes = {"WIDTH": problem.width, "BLOCK": next_power_of_two(problem.width)}
    table = table.view(torch.uint8) if problem.in_fp8 else table  # Triton has no E4M3 before sm_89
    launch(_lookup_rows, (ids.numel(),), problem.device, ids, table, scale, out, **sizes, num_warps=1)
    return out
