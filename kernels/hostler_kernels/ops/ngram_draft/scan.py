# SPDX-License-Identifier: Apache-2.0
"""Suffix lookup in Triton. Bound by the latency of its loads, so each sequence's scan is spread widely.

A program of the first kernel takes one tile of the history, and its share of the sequence's own tiles. It
leaves its best match as a key: the length, then whether it is the sequence's own, and then where it ends.
The second kernel picks the largest key, and copies what followed.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.ngram_draft.reference import LONGEST_MATCH, History, NGramDraftProblem
from hostler_kernels.runtime.batch_triton import PLAN_STRIDE, YIELDS_COLUMN, read_chunk
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_BLOCK = 4096
_LONGEST_MATCH = tl.constexpr(LONGEST_MATCH)
_STRIDE = tl.constexpr(4)  # tokens that are compared between two checks of whether any match goes on
_IS_OWN = tl.constexpr(1 << 24)
_LENGTH_UNIT = tl.constexpr(1 << 25)


@kernel()
def _read_text_end(
    plan: tl.tensor, computed: tl.tensor, width: tl.tensor, NUM_GIVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the request of this program's chunk, its text's last position, and whether it gets drafts."""
    chunk = tl.program_id(0)
    request, _, _ = read_chunk(plan, chunk)
    last = tl.load(computed + request, request >= 0, 0) + NUM_GIVEN
    yields = tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN)
    return request, last, (request >= 0) & (yields != 0) & (last < width)


@kernel()
def _best_match(
    source: tl.tensor, ends: tl.tensor, candidates: tl.tensor, text: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """Returns the key of the longest match among the `candidates` of a tile's `ends`, or 0 for none."""
    lengths = tl.zeros_like(ends)
    alive = candidates.to(tl.int32)
    compared = tl.full([], 0, tl.int32)
    while (compared < _LONGEST_MATCH) & (tl.max(alive) > 0):
        was_alive = alive > 0
        for step in tl.static_range(_STRIDE):
            back = compared + step
            found = tl.load(source + ends - back, was_alive & (ends >= back), -1)
            alive &= (found == tl.load(text + last - back, last >= back, -2)).to(tl.int32)
            lengths += alive
        compared += _STRIDE
    return tl.max(tl.where(lengths > 0, lengths * _LENGTH_UNIT + ends, 0))


@kernel("width")
def _find_matches(
    plan: tl.tensor,
    tokens: tl.tensor,
    computed: tl.tensor,
    history: tl.tensor,
    page_owners: tl.tensor,
    request_owners: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    NUM_GIVEN: tl.constexpr,
    HISTORY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `keys`, [chunks, TILES], which is also the grid."""
    tile = tl.program_id(1)
    pdl_wait(PDL)
    request, last, is_wanted = _read_text_end(plan, computed, width, NUM_GIVEN)
    if is_wanted:
        text = tokens + request * width
        best = tl.full([], 0, tl.int32)
        PAGES: tl.constexpr = BLOCK // PAGE_SIZE
        pages = tile * PAGES + tl.arange(0, PAGES)
        exists = pages < HISTORY // PAGE_SIZE
        is_owned = exists & (tl.load(page_owners + pages, exists, 0) == tl.load(request_owners + request))
        if tl.max(is_owned.to(tl.int32)) > 0:
            ends = pages[:, None] * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
            candidates = tl.load(history + ends, is_owned[:, None], -1) == tl.load(text + last)
            candidates &= tl.load(history + ends + 1, candidates & (ends + 1 < HISTORY), -1) >= 0
            best = _best_match(history, ends, candidates, text, last)
        # The history fills from its start, so the last programs have the least of it.
        for first in range((TILES - 1 - tile) * BLOCK, last, TILES * BLOCK):
            own_ends = first + tl.arange(0, BLOCK)
            own = _best_match(text, own_ends, own_ends < last, text, last)
            best = tl.maximum(best, tl.where(own > 0, own + _IS_OWN, 0))
        tl.store(keys + tl.program_id(0) * TILES + tile, best)


@kernel("width", "out_width")
def _copy_drafts(
    plan: tl.tensor,
    tokens: tl.tensor,
    computed: tl.tensor,
    history: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    out_width: tl.tensor,
    DEPTH: tl.constexpr,
    NUM_GIVEN: tl.constexpr,
    HISTORY: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk."""
    chunk = tl.program_id(0)
    tiles = tl.arange(0, BLOCK_TILES)
    ahead = tl.arange(0, 32)
    pdl_wait(PDL)
    request, last, is_wanted = _read_text_end(plan, computed, width, NUM_GIVEN)
    text = tokens + request * width
    best = tl.max(tl.load(keys + chunk * TILES + tiles, is_wanted & (tiles < TILES), 0))
    end = best % _IS_OWN
    is_past = (best > 0) & ((best & _IS_OWN) == 0)

    following = tl.load(history + end + 1 + ahead, is_past & (end + 1 + ahead < HISTORY), -1)
    from_past = tl.where(ahead < tl.min(tl.where(following < 0, ahead, 32)), following, 0)
    period = tl.where((best & _IS_OWN) != 0, last - end, 1)
    from_own = tl.load(text + last + 1 - period + ahead % period, is_wanted & (ahead < DEPTH), 0)
    drafts = tl.where(is_past, from_past, from_own)
    tl.store(text + last + 1 + ahead, drafts, is_wanted & (ahead < DEPTH) & (last + 1 + ahead < width))
    tl.store(out + (chunk + 1) * out_width - DEPTH + ahead, drafts, ahead < DEPTH)


def ngram_draft(
    problem: NGramDraftProblem, plan: Tensor, tokens: Tensor, computed: Tensor, history: History, out: Tensor
) -> None:
    chunks = len(plan)
    history_size = problem.history_pages * problem.page_size
    tiles = ceil_div(history_size, _BLOCK)
    common = {
        "plan": plan,
        "tokens": tokens,
        "computed": computed,
        "history": history.tokens,
        "keys": plan.new_empty(chunks, tiles),
        "width": tokens.shape[1],
        "NUM_GIVEN": problem.num_given,
        "HISTORY": history_size,
        "TILES": tiles,
    }
    launch(
        _find_matches,
        (chunks, tiles),
        problem.device,
        **common,
        page_owners=history.page_owners,
        request_owners=history.request_owners,
        PAGE_SIZE=problem.page_size,
        BLOCK=_BLOCK,
        num_warps=8,
    )
    launch(
        _copy_drafts,
        (chunks,),
        problem.device,
        **common,
        out=out,
        out_width=out.shape[1],
        DEPTH=problem.depth,
        BLOCK_TILES=next_power_of_two(tiles),
        num_warps=1,
    )
