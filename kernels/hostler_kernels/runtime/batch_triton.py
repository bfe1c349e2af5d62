# SPDX-License-Identifier: Apache-2.0
"""Reads and writes the plan of batch.py in Triton."""

import triton.language as tl

from hostler_kernels.runtime.batch import COUNT, FIRST, MASKED, PLAN_WIDTH, REQUEST, YIELDS
from hostler_kernels.runtime.jit import kernel

PLAN_STRIDE = tl.constexpr(PLAN_WIDTH)
YIELDS_COLUMN = tl.constexpr(YIELDS)
_REQUEST = tl.constexpr(REQUEST)
_FIRST = tl.constexpr(FIRST)
_COUNT = tl.constexpr(COUNT)
_MASKED = tl.constexpr(MASKED)


@kernel()
def read_chunk(plan: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a chunk's request index, the index of its first token, and its number of tokens."""
    entry = plan + chunk * PLAN_STRIDE
    return tl.load(entry + _REQUEST).to(tl.int64), tl.load(entry + _FIRST), tl.load(entry + _COUNT)


@kernel()
def read_request_early(plan: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Returns a chunk's request index, by a volatile load that may come before `pdl_wait`."""
    return tl.load(plan + chunk * PLAN_STRIDE + _REQUEST, volatile=True).to(tl.int64)


@kernel()
def read_firsts(plan: tl.tensor, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the index of each chunk's first token."""
    return tl.load(plan + chunks * PLAN_STRIDE + _FIRST, mask, 0)


@kernel()
def is_masked(plan: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return tl.load(plan + chunk * PLAN_STRIDE + _MASKED) != 0


@kernel()
def write_chunks(
    plan: tl.tensor,
    chunks: tl.tensor,
    mask: tl.tensor,
    request: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    yields: tl.tensor,
    masked: tl.tensor,
) -> None:
    """Writes those rows of a plan. Each column's value is one for all, or one for each."""
    entries = plan + chunks * PLAN_STRIDE
    tl.store(entries + _REQUEST, request, mask)
    tl.store(entries + _FIRST, first, mask)
    tl.store(entries + _COUNT, count, mask)
    tl.store(entries + YIELDS_COLUMN, yields, mask)
    tl.store(entries + _MASKED, masked, mask)
