# SPDX-License-Identifier: Apache-2.0
"""Sparse MLA that decodes a quantized cache in registers. The kernel is `sparse_mla_quantized.cu`."""

import functools

import torch
from torch import Tensor

from hostler_kernels.ops.attention.mla.reference import MMA_HEADS, MLAOutput, MLAProblem, SlidingWindow
from hostler_kernels.ops.attention.mla.warpgroup import entry_constants, launch_sparse
from hostler_kernels.runtime.cuda.program import Program


def _tile_keys(problem: MLAProblem) -> int:
    """Two thread blocks must fit in 99 KiB."""
    return 32 if problem.entry.format == "nvfp4" else 16


@functools.cache
def _program(problem: MLAProblem, out_dtype: torch.dtype) -> Program:
    return Program.of(
        "ops/attention/mla/sparse_mla_quantized.cu",
        threads=128,
        shared_bytes=0,
        **entry_constants(problem, out_dtype),
        TOP_K=problem.top_k,
        BY_HEAD=problem.returns_lse,
        KEYS=_tile_keys(problem),
    )


def sparse_mla(
    problem: MLAProblem,
    queries: Tensor,
    cache: Tensor | None,
    slots: Tensor | None,
    window: SlidingWindow | None = None,
) -> MLAOutput:
    program = functools.partial(_program, problem)
    return launch_sparse(program, problem, queries, cache, slots, rows=MMA_HEADS, keys=_tile_keys(problem))
