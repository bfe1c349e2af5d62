# SPDX-License-Identifier: Apache-2.0
"""An exact top-k, a block to a token. Four histograms find the last winner, and a fifth pass lists them all.

Nothing is gathered into a bucket, so no count of ties can overflow one. Bound by those passes.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.indexer import ChoiceProblem
from hostler_kernels.jit import await_inputs, kernel, launch


@kernel()
def _ordered(scores: tl.tensor, at: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Integers that order as the scores do."""
    values = tl.load(scores + at, at < length, 0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@kernel("score_stride", "table_stride")
def _choose(
    all_scores: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    visible: tl.tensor,
    slots: tl.tensor,
    score_stride: tl.tensor,
    table_stride: tl.tensor,
    COUNT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    scores, out, steps, digits = (
        all_scores + token * score_stride,
        slots + token * COUNT,
        tl.arange(0, BLOCK),
        tl.arange(0, 256),
    )
    await_inputs(OVERLAP)
    length, pages = tl.load(visible + token), page_table + tl.load(rows + token).to(tl.int64) * table_stride

    threshold, ties_wanted = tl.zeros([], tl.uint32), tl.full([], COUNT, tl.int32)
    if length > COUNT:
        for shift in tl.static_range(24, -8, -8):
            counts = tl.zeros([256], tl.int32)
            for first in range(0, length, BLOCK):
                keys = _ordered(scores, first + steps, length)
                running = (first + steps < length) & ((keys ^ threshold) >> shift < 256)
                counts += tl.histogram((keys >> shift & 255).to(tl.int32), 256, running)
            above = tl.sum(counts) - tl.cumsum(counts)
            digit = tl.min(tl.where(above < ties_wanted, digits, 255))
            ties_wanted -= tl.sum(tl.where(digits == digit, above, 0))
            threshold |= digit.to(tl.uint32) << shift

    listed = tl.zeros([], tl.int32)
    for first in range(0, length, BLOCK):
        at = first + steps
        keys = _ordered(scores, at, length)
        tied = ((at < length) & (keys == threshold)).to(tl.int32)
        wins = (at < length) & ((keys > threshold) | (tied != 0) & (tl.cumsum(tied) <= ties_wanted))
        slot = tl.load(pages + at // PAGE, wins, 0) * PAGE + at % PAGE
        tl.store(out + listed + tl.cumsum(wins.to(tl.int32)) - 1, slot, wins)
        listed += tl.sum(wins.to(tl.int32))
        ties_wanted -= tl.sum(tied)
    for first in range(listed, COUNT, BLOCK):
        tl.store(out + first + steps, -1, first + steps < COUNT)


def choose(
    problem: ChoiceProblem, scores: Tensor, page_table: Tensor, rows: Tensor, visible: Tensor
) -> Tensor:
    slots = visible.new_empty(len(scores), problem.count)
    launch(
        _choose,
        (len(scores),),
        problem.device,
        *(scores, page_table, rows, visible, slots, scores.stride(0), page_table.stride(0)),
        COUNT=problem.count,
        PAGE=problem.entries,
        BLOCK=64 if problem.count < 64 else 4096,
        num_warps=1 if problem.count < 64 else 16,
    )
    return slots
