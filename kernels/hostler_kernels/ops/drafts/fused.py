# SPDX-License-Identifier: Apache-2.0
"""The bookkeeping of a step with drafts in Triton, in one kernel for each operator. Bound by the launch."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from hostler_kernels.ops.drafts.reference import Chain, ChainLink
from hostler_kernels.runtime.batch import PLAN_WIDTH
from hostler_kernels.runtime.batch_triton import (
    PLAN_STRIDE,
    YIELDS_COLUMN,
    is_masked,
    read_chunk,
    write_chunks,
)
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Problem

_ROUNDS = tl.constexpr(32)  # a chunk's last token and its drafts, at most
_BLOCK = 1024


@kernel("num_decodes", "num_drafts")
def _split_drafts(
    plan: tl.tensor,
    lengths: tl.tensor,
    new_plan: tl.tensor,
    new_lengths: tl.tensor,
    num_decodes: tl.tensor,
    num_drafts: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk. Attention reads a plan before its own wait, so no kernel may start early."""
    chunk = tl.program_id(0)
    offsets = tl.arange(0, _ROUNDS)
    if PDL:
        gdc_wait()
    request, first, count = read_chunk(plan, chunk)
    yields = tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN)
    is_decode = chunk < num_decodes
    num_rows = tl.where(is_decode, count, 1)
    rows = tl.where(is_decode, first, chunk + num_drafts) + offsets
    mask = offsets < num_rows
    write_chunks(
        new_plan,
        rows,
        mask,
        request,
        first + offsets,
        tl.where(is_decode, 1, count),
        yields,
        is_masked(plan, chunk),
    )
    own_lengths = tl.load(lengths + chunk) - (num_rows - 1 - offsets)
    tl.store(new_lengths + rows, tl.where(request >= 0, own_lengths, 0), mask)


def split_drafts(
    problem: Problem, plan: Tensor, lengths: Tensor, num_decodes: int, num_drafts: int
) -> tuple[Tensor, Tensor]:
    new_plan = plan.new_empty(len(plan) + num_drafts, PLAN_WIDTH)
    new_lengths = plan.new_empty(len(new_plan))
    launch(
        _split_drafts,
        (len(plan),),
        problem.device,
        plan,
        lengths,
        new_plan=new_plan,
        new_lengths=new_lengths,
        num_decodes=num_decodes,
        num_drafts=num_drafts,
        num_warps=1,
    )
    return new_plan, new_lengths


@kernel("num_rounds")
def _plan_rounds(
    plan: tl.tensor, new_plan: tl.tensor, sampled_from: tl.tensor, num_rounds: tl.tensor, PDL: tl.constexpr
) -> None:
    """A program takes one chunk."""
    chunk = tl.program_id(0)
    rounds = tl.arange(0, _ROUNDS)
    rows = chunk * num_rounds + rounds
    mask = rounds < num_rounds
    pdl_wait(PDL)
    request, first, count = read_chunk(plan, chunk)
    yields = tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN)
    drafts_left = tl.maximum(yields - 1, 0) - rounds
    requests = tl.where(drafts_left < 0, -1, request)
    write_chunks(
        new_plan,
        rows,
        mask,
        requests,
        rows,
        count - drafts_left,
        yields - drafts_left,
        is_masked(plan, chunk),
    )
    tl.store(sampled_from + rows, first + count - 1 - tl.maximum(drafts_left, 0), mask)


def plan_rounds(problem: Problem, plan: Tensor, num_rounds: int) -> tuple[Tensor, Tensor]:
    new_plan = plan.new_empty(len(plan) * num_rounds, PLAN_WIDTH)
    sampled_from = plan.new_empty(len(new_plan))
    launch(_plan_rounds, (len(plan),), problem.device, plan, new_plan, sampled_from, num_rounds, num_warps=1)
    return new_plan, sampled_from


@kernel("source", "stride", "width")
def _take_rows(
    indices: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program copies BLOCK words of one row."""
    row = tl.program_id(0).to(tl.int64)
    words = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    values = tl.load(source + tl.load(indices + row).to(tl.int64) * stride + words, words < width)
    tl.store(out + row * width + words, values, words < width)


def take_rows(problem: Problem, indices: Tensor, source: Tensor) -> Tensor:
    words = source.flatten(1).view(torch.int32)
    width = words.shape[1]
    out = words.new_empty(len(indices), width)
    grid = (len(indices), ceil_div(width, _BLOCK))
    launch(_take_rows, grid, problem.device, indices, words, out, words.stride(0), width, BLOCK=_BLOCK)
    return out.view(source.dtype).view(len(out), *source.shape[1:])


@kernel("count", "width")
def _next_tokens(
    requests: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK of the step's tokens."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < count
    pdl_wait(PDL)
    own = tl.load(requests + indices, mask, -1).to(tl.int64)
    following = tokens + own * width + tl.load(positions + indices, mask, 0) + 1
    tl.store(out + indices, tl.load(following, own >= 0, 0), mask)


def next_tokens(problem: Problem, requests: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    out = torch.empty_like(positions)
    launch(
        _next_tokens,
        (ceil_div(len(out), _BLOCK),),
        problem.device,
        requests,
        positions,
        tokens,
        out,
        count=len(out),
        width=tokens.shape[1],
        BLOCK=_BLOCK,
    )
    return out


@kernel("width", "out_stride", "column", "ahead")
def _extend_chain(
    plan: tl.tensor,
    sampled: tl.tensor,
    tokens: tl.tensor,
    computed: tl.tensor,
    allocated: tl.tensor,
    advanced: tl.tensor,
    out: tl.tensor,
    drafts: tl.tensor,
    pass_plan: tl.tensor,
    sample_plan: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    column: tl.tensor,
    ahead: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """A program takes one chunk."""
    chunk = tl.program_id(0)
    pdl_wait(PDL)
    request, _, _ = read_chunk(plan, chunk)
    yields = tl.load(plan + chunk * PLAN_STRIDE + YIELDS_COLUMN)
    is_wanted = (request >= 0) & (yields != 0)
    position = tl.load(computed + request, is_wanted, 0) + ahead
    end = tl.load(allocated + request, is_wanted, 0)
    draft = tl.maximum(tl.load(sampled + chunk), 0)
    tl.store(drafts + chunk, draft)
    if ahead > 0:
        tl.store(out + chunk * out_stride + column, draft)
        tl.store(tokens + request * width + position, draft, is_wanted & (position < width))
        tl.store(advanced + request, position - 1, is_wanted)
    write_chunks(pass_plan, chunk, None, tl.where(position < end, request, -1), chunk, 1, yields, 0)
    write_chunks(
        sample_plan, chunk, None, tl.where(position + 1 < end, request, -1), chunk, ahead + 1, yields, 0
    )


def extend_chain(
    problem: Problem, plan: Tensor, sampled: Tensor, chain: Chain, out: Tensor, column: int, ahead: int
) -> ChainLink:
    link = ChainLink(torch.empty_like(sampled), torch.empty_like(plan), torch.empty_like(plan))
    launch(
        _extend_chain,
        (len(plan),),
        problem.device,
        plan,
        sampled,
        **chain._asdict(),
        out=out,
        **link._asdict(),
        width=chain.tokens.shape[1],
        out_stride=out.stride(0),
        column=column,
        ahead=ahead,
        num_warps=1,
    )
    return link
