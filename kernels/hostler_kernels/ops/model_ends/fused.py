# SPDX-License-Identifier: Apache-2.0
"""The model's ends in Triton. Bound by the launch, or for many tokens by memory."""

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.model_ends.reference import BestLogitsProblem, EndNormProblem, LogitsProblem
from hostler_kernels.ops.norm_rope.arithmetic import inverse_rms
from hostler_kernels.ops.norm_rope.fused import load_gains
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_LOGITS_BLOCK = 2048


@kernel()
def _norm_of_mean(
    first: tl.tensor,
    second: tl.tensor,
    first_weight: tl.tensor,
    second_weight: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    STREAMS: tl.constexpr,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is [tokens, inputs]. One or two of [tokens, STREAMS, SIZE] -> [tokens, inputs, SIZE]"""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)[None, :]
    is_first = tl.program_id(1) == 0
    source = (first if is_first else second) + token * STREAMS * SIZE + dims
    gains = load_gains(first_weight if is_first else second_weight, dims, dims < SIZE, OFFSET)
    pdl_wait(PDL)
    total = tl.zeros([1, BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        total += tl.load(source + stream * SIZE, dims < SIZE, 0)
    mean = (total / STREAMS).to(out.dtype.element_ty).to(tl.float32)
    normed = mean * inverse_rms(mean * mean, SIZE, EPSILON) * gains
    tl.store(out + (token * tl.num_programs(1) + tl.program_id(1)) * SIZE + dims, normed, dims < SIZE)


def _norm_each(problem: EndNormProblem, inputs: list[Tensor], weights: list[Tensor]) -> Tensor:
    norm = problem.norm
    out = inputs[0].new_empty(len(inputs[0]), len(inputs) * norm.size)
    block = next_power_of_two(norm.size)
    launch(
        _norm_of_mean,
        (len(out), len(inputs)),
        problem.device,
        inputs[0].contiguous(),
        inputs[-1].contiguous(),
        weights[0],
        weights[-1],
        out,
        SIZE=norm.size,
        STREAMS=problem.streams,
        EPSILON=norm.epsilon,
        OFFSET=norm.offset,
        BLOCK=block,
        num_warps=min(16, max(1, block // 512)),
    )
    return out


def join_norms(
    problem: EndNormProblem, first: Tensor, second: Tensor, first_weight: Tensor, second_weight: Tensor
) -> Tensor:
    return _norm_each(problem, [first, second], [first_weight, second_weight])


def mean_norm(problem: EndNormProblem, streams: Tensor, weight: Tensor) -> Tensor:
    return _norm_each(problem, [streams], [weight])


@kernel()
def _place_logits(
    parts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is [tokens, ranks, blocks]."""
    token = tl.program_id(0).to(tl.int64)
    rank = tl.program_id(1)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    logits = tl.load(parts + (rank * tl.num_programs(0) + token) * WIDTH + columns, columns < WIDTH)
    logits = CAP * (2 * tl.sigmoid(logits * (2 * SCALE / CAP)) - 1) if CAP is not None else logits * SCALE
    tl.store(out + (token * tl.num_programs(1) + rank) * WIDTH + columns, logits, columns < WIDTH)


def place_logits(problem: LogitsProblem, parts: Tensor, out: Tensor) -> None:
    launch(
        _place_logits,
        (len(parts), problem.ranks, ceil_div(problem.width, _LOGITS_BLOCK)),
        problem.device,
        parts.transpose(0, 1).contiguous(),
        out,
        WIDTH=problem.width,
        SCALE=problem.scale,
        CAP=problem.cap or None,
        BLOCK=_LOGITS_BLOCK,
    )


@kernel()
def _offer_logits(
    bits: tl.tensor,
    best: tl.tensor,
    offers: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, BLOCK)
    mask = places < COUNT
    pdl_wait(PDL)
    indices = tl.load(best + token * COUNT + places, mask, 0)
    tl.store(offers + token * 2 * COUNT + places, tl.load(bits + token * WIDTH + indices), mask)
    tl.store(offers + token * 2 * COUNT + COUNT + places, indices, mask)


def offer_logits(problem: BestLogitsProblem, shard: Tensor, best: Tensor) -> Tensor:
    offers = best.new_empty(len(shard), 2 * problem.count)
    launch(
        _offer_logits,
        (len(shard),),
        problem.device,
        shard.view(torch.int32),
        best,
        offers,
        WIDTH=problem.width,
        COUNT=problem.count,
        BLOCK=next_power_of_two(problem.count),
    )
    return offers


@kernel()
def _spread_logits(
    offers: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is [tokens, ranks, blocks]. A program fills its block, and then puts in the offers for it."""
    token = tl.program_id(0).to(tl.int64)
    rank = tl.program_id(1)
    offer = offers + (rank * tl.num_programs(0) + token) * 2 * COUNT + tl.arange(0, BLOCK_COUNT)
    mask = tl.arange(0, BLOCK_COUNT) < COUNT
    row = out + (token * tl.num_programs(1) + rank) * WIDTH
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    logits = tl.load(offer, mask).to(tl.float32, bitcast=True)
    indices = tl.maximum(tl.load(offer + COUNT, mask, 0), 0)
    tl.store(row + columns, float("-inf"), columns < WIDTH)
    tl.debug_barrier()
    tl.store(row + indices, logits, mask & (indices // BLOCK == tl.program_id(2)) & (indices < WIDTH))


def spread_logits(problem: BestLogitsProblem, offers: Tensor, out: Tensor) -> None:
    launch(
        _spread_logits,
        (len(offers), problem.ranks, ceil_div(problem.width, _LOGITS_BLOCK)),
        problem.device,
        offers.transpose(0, 1).contiguous(),
        out,
        WIDTH=problem.width,
        COUNT=problem.count,
        BLOCK_COUNT=next_power_of_two(problem.count),
        BLOCK=_LOGITS_BLOCK,
    )
