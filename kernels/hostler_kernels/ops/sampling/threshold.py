# SPDX-License-Identifier: Apache-2.0
"""Finds the lowest score that min-p, top-k and top-p keep, by bisection. Bound by its reductions' latency.

A program takes one chunk. It starts from the maximum of each group of tokens: the k-th best of those is no
higher than the k-th best score, so only the groups that reach it matter, and they mostly fit in registers.
If they do not, top-k reads all scores from L2 for each step of its bisection, and top-p is left open.
"""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.sampling import reference
from hostler_kernels.runtime import batch
from hostler_kernels.runtime.batch import RequestTable
from hostler_kernels.runtime.batch_triton import read_chunk
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

GROUP = tl.constexpr(32)
SCAN_BLOCK = 8192  # tokens that a program reads at a time, when it reads all of a chunk's scores
_HELD_GROUPS = 128
_WARPS = 16

_FLOAT_PARAMS_WIDTH = tl.constexpr(batch.FLOAT_PARAMS_WIDTH)
_TEMPERATURE = tl.constexpr(batch.TEMPERATURE)
_TOP_P = tl.constexpr(batch.TOP_P)
_MIN_P = tl.constexpr(batch.MIN_P)
_INT_PARAMS_WIDTH = tl.constexpr(batch.INT_PARAMS_WIDTH)
_TOP_K = tl.constexpr(batch.TOP_K)
_NOISE_RANGE = tl.constexpr(reference.NOISE_RANGE)


@kernel()
def truncates(float_params: tl.tensor, int_params: tl.tensor) -> tl.tensor:
    """Whether a request needs a threshold."""
    by_mass = (tl.load(float_params + _TOP_P) < 1) | (tl.load(float_params + _MIN_P) > 0)
    return (tl.load(float_params + _TEMPERATURE) > 0) & (by_mass | (tl.load(int_params + _TOP_K) > 0))


@kernel()
def _partition(values: tl.tensor, weights: tl.tensor, pivot: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the weights from `pivot` up, the values from it up, and the other values. Gaps are neutral."""
    kept = values >= pivot
    return (
        tl.where(kept, weights, 0),
        tl.where(kept, values, float("inf")),
        tl.where(kept, float("-inf"), values),
    )


@kernel()
def _raise_threshold(
    scores: tl.tensor,
    weights: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr = None,
    BLOCK: tl.constexpr = None,
) -> tl.tensor:
    """Bisects for the highest threshold that keeps a weight of `wanted`. Both ends snap to real scores.

    `scores` holds the scores, or with a VOCAB points at them.
    """
    while low < high:
        middle = 0.5 * (low + high)
        pivot = tl.where(middle > low, middle, high)
        if VOCAB is None:
            kept, above, below = _partition(scores, weights, pivot)
        else:
            kept, above, below = _partition(tl.full([BLOCK], float("-inf"), tl.float32), weights, pivot)
            for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
                tokens = first + tl.arange(0, BLOCK)
                part = _partition(tl.load(scores + tokens, tokens < VOCAB, float("-inf")), weights, pivot)
                kept += part[0]
                above = tl.minimum(above, part[1])
                below = tl.maximum(below, part[2])
        if tl.sum(kept) >= wanted:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@kernel()
def _find_threshold(
    all_scores: tl.tensor,
    all_maxima: tl.tensor,
    all_held: tl.tensor,
    thresholds: tl.tensor,
    open_top_ps: tl.tensor,
    plan: tl.tensor,
    all_float_params: tl.tensor,
    all_int_params: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    HELD_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    one = tl.full([], 1, tl.float32)
    low = tl.full([], float("-inf"), tl.float32)
    open_top_p = one
    pdl_wait(PDL)
    request, _, _ = read_chunk(plan, chunk)
    float_params = all_float_params + tl.maximum(request, 0) * _FLOAT_PARAMS_WIDTH
    int_params = all_int_params + tl.maximum(request, 0) * _INT_PARAMS_WIDTH
    if (request >= 0) & truncates(float_params, int_params):
        scores = all_scores + chunk * VOCAB
        top_p = tl.load(float_params + _TOP_P)
        top_k = tl.load(int_params + _TOP_K).to(tl.float32)
        groups = tl.arange(0, BLOCK_GROUPS)
        maxima = tl.load(all_maxima + chunk * GROUPS + groups, groups < GROUPS, float("-inf"))
        best = tl.max(maxima)
        low = best + tl.maximum(tl.log(tl.maximum(tl.load(float_params + _MIN_P), 1e-30)), -_NOISE_RANGE)
        if top_k > 0:
            low = _raise_threshold(maxima, one, low, best, top_k)
        reaches = (maxima >= low).to(tl.int32)
        num_held = tl.sum(reaches)
        if num_held <= HELD_GROUPS:
            held = all_held + chunk * HELD_GROUPS
            tl.store(held + tl.cumsum(reaches) - 1, groups, reaches != 0)
            tl.debug_barrier()
            places = tl.arange(0, HELD_GROUPS * GROUP)
            exists = places // GROUP < num_held
            tokens = tl.load(held + places // GROUP, exists, 0) * GROUP + places % GROUP
            values = tl.load(scores + tokens, exists & (tokens < VOCAB), float("-inf"))
            if top_k > 0:
                low = _raise_threshold(values, one, low, best, top_k)
            if (top_p < 1) & (low < best):
                masses = tl.where(values >= low, tl.exp(values - best), 0)
                low = _raise_threshold(values, masses, low, best, top_p * tl.sum(masses))
        else:
            open_top_p = top_p
            if top_k > 0:
                low = _raise_threshold(scores, one, low, best, top_k, VOCAB, BLOCK)
    tl.store(thresholds + chunk, low)
    tl.store(open_top_ps + chunk, open_top_p)


def find_thresholds(
    device: Device, scores: Tensor, maxima: Tensor, plan: Tensor, table: RequestTable
) -> tuple[Tensor, Tensor]:
    """Returns each chunk's threshold, and the top-p that is still to be applied above it.

    `scores` is [chunks, vocab size], and `maxima` [chunks, groups].
    """
    chunks, vocab = scores.shape
    thresholds = scores.new_empty(chunks)
    open_top_ps = torch.empty_like(thresholds)
    launch(
        _find_threshold,
        (chunks,),
        device,
        all_scores=scores,
        all_maxima=maxima,
        all_held=plan.new_empty(chunks, _HELD_GROUPS),
        thresholds=thresholds,
        open_top_ps=open_top_ps,
        plan=plan,
        all_float_params=table.float_params,
        all_int_params=table.int_params,
        VOCAB=vocab,
        GROUPS=maxima.shape[1],
        BLOCK_GROUPS=next_power_of_two(maxima.shape[1]),
        HELD_GROUPS=_HELD_GROUPS,
        BLOCK=SCAN_BLOCK,
        num_warps=_WARPS,
    )
    return thresholds, open_top_ps
