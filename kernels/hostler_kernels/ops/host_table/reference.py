# SPDX-License-Identifier: Apache-2.0
"""An embedding lookup in a table that stays in host memory."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class HostTableProblem(Problem):
    width: int
    in_fp8: bool = False


def allocate_table(shape: tuple[int, ...], dtype: torch.dtype, device: Device) -> Tensor:
    """Allocates pinned memory, which a GPU reads directly. torch's pinning rounds up to a power of two."""
    table = torch.empty(shape, dtype=dtype)
    if device.torch_device.type != "cpu":
        table.view(torch.uint8).zero_()  # every core maps pages, where the driver would use one
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(table.data_ptr(), table.nbytes, 0)):
            raise MemoryError(f"{table.nbytes} bytes of host memory cannot be pinned")
        weakref.finalize(table, runtime.cudaHostUnregister, table.data_ptr())
    return table


def lookup_rows(problem: HostTableProblem, ids: Tensor, table: Tensor, scale: Tensor | None = None) -> Tensor:
    """Returns [*ids' shape, width] on the device of `ids`, from a table of [rows, width].

    A table in FP8 has one `scale` for all its values.
    """
    rows = table.view(torch.uint8)[ids.cpu()].view(table.dtype).to(ids.device, problem.dtype)
    return rows if scale is None else rows.mul_(scale)
