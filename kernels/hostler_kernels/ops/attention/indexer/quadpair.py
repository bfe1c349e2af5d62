# SPDX-License-Identifier: Apache-2.0
"""The indexer's scores on Volta's tensor cores. The kernel is `index_scores_quadpair.cu`."""

import functools

from torch import Tensor

from hostler_kernels.gemm.volta.contracts import needs_quadpairs
from hostler_kernels.ops.attention.indexer.reference import ScoringProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import FORMAT_TYPES, Program, aligned_contiguous
from hostler_kernels.runtime.rounding import ceil_div

_THREADS = 256
_MAX_UNSHARED_TOKENS = 64  # so few tokens mostly belong to different requests
_MAX_TILE_TOKENS = 16
_TILE_BYTES = 46 * 1024  # two thread blocks fit in an SM


def _token_bytes(problem: ScoringProblem) -> int:
    """The shared memory that one token's queries and weights take."""
    return ceil_div(problem.heads, 8) * 8 * (16 * (problem.head_dim // 8 | 1) + 4)


def scores_contract(problem: ScoringProblem) -> str | None:
    if reason := needs_quadpairs(problem):
        return reason
    if problem.head_dim % 8 or problem.head_dim > 256:
        return "needs a head size that is a multiple of 8, up to 256"
    fits = _token_bytes(problem) <= problem.device.shared_memory
    return None if fits else "needs heads that fit in shared memory"


@functools.cache
def _program(problem: ScoringProblem, tile_tokens: int) -> Program:
    shared_bytes = tile_tokens * _token_bytes(problem)
    return Program.of(
        "ops/attention/indexer/index_scores_quadpair.cu",
        threads=_THREADS,
        shared_bytes=shared_bytes,
        SHARED_BYTES=shared_bytes,
        Format=FORMAT_TYPES[problem.format.name if problem.format else "plain"],
        TOKENS=tile_tokens,
        HEADS=problem.heads,
        DIM=problem.head_dim,
        PAGE_SIZE=problem.page_size,
    )


def index_scores(
    problem: ScoringProblem,
    queries: Tensor,
    weights: Tensor,
    out: Tensor,
    cache: Tensor,
    block_table: Tensor,
    requests: Tensor,
    visible: Tensor,
) -> None:
    num_tokens = len(queries)
    tile_tokens = 1
    if num_tokens > _MAX_UNSHARED_TOKENS:
        tile_tokens = max(1, min(_MAX_TILE_TOKENS, _TILE_BYTES // _token_bytes(problem)))
    num_tiles = ceil_div(num_tokens, tile_tokens)
    num_splits = min(ceil_div(4 * problem.device.num_sms, num_tiles), ceil_div(out.shape[1], _THREADS))
    launch_program(
        _program(problem, tile_tokens),
        (num_tiles, num_splits),
        problem.device,
        aligned_contiguous(queries),
        weights[0],
        out[0],
        cache[0],
        block_table[0],
        requests,
        visible,
        cache.stride(0) * cache.itemsize,
        out.stride(0),
        block_table.stride(0),
        weights.stride(0),
        num_tokens,
    )
