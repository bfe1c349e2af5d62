# SPDX-License-Identifier: Apache-2.0
"""The route of the lookup in a host table."""

from typing import Any

import torch

from hostler_kernels.ops.host_table import reference
from hostler_kernels.ops.host_table.reference import HostTableProblem, allocate_table
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu


def _example(problem: HostTableProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    dtype = torch.float8_e4m3fn if problem.in_fp8 else problem.dtype
    table = allocate_table((999, problem.width), dtype, problem.device).copy_(rng.normal(999, problem.width))
    scale = rng.normal(1, dtype=torch.float32) if problem.in_fp8 else None
    return rng.integers(0, 999, tokens, 3).long(), table, scale


def _load_direct() -> Implementation:
    from hostler_kernels.ops.host_table.direct import lookup_rows

    return lookup_rows


HOST_TABLE = Operator(
    "host_table",
    reference.lookup_rows,
    routes=(Route[HostTableProblem]("table.direct", _load_direct, needs_gpu, batch_invariant=True),),
    example=_example,
    reference_captures=False,
)
