# SPDX-License-Identifier: Apache-2.0
"""The causal conv1d in Triton. A program takes BLOCK channels of a few tokens. Bound by memory."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.state_ring.reference import ConvolutionProblem
from hostler_kernels.runtime.batch import TokenMetadata
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div

_TOKENS = 16
_BLOCK = 128


@kernel("num_tokens")
def _causal_conv1d(
    values: tl.tensor,
    ring: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor | None,
    second: tl.tensor | None,
    out: tl.tensor,
    token_stride: tl.tensor,
    ring_stride: tl.tensor,
    first_stride: tl.tensor | None,
    second_stride: tl.tensor | None,
    num_tokens: tl.tensor,
    RING_LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PASSTHROUGH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    DILATION: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    value_ptrs = values + tokens * token_stride + columns
    token_mask = tokens < num_tokens
    mask = columns < WIDTH
    pdl_wait(PDL)
    request = tl.load(requests + tokens, token_mask, -1).to(tl.int64)
    position = tl.load(positions + tokens, token_mask, 0)
    in_step = tl.load(before + tokens, token_mask, 0)
    for tap in tl.static_range(KERNEL_SIZE):
        back = (KERNEL_SIZE - 1 - tap) * DILATION
        exists = mask & (request >= 0) & (position >= back)
        ring_offset = (position - back) % RING_LENGTH * WIDTH
        earlier = tl.load(value_ptrs - back * token_stride, exists & (back <= in_step), 0)
        if tap < KERNEL_SIZE - 1:
            earlier += tl.load(
                ring + request * ring_stride + ring_offset + columns, exists & (back > in_step), 0
            )
        total += earlier.to(tl.float32) * tl.load(weight + columns * KERNEL_SIZE + tap, mask, 0)
    total *= tl.sigmoid(total)
    SECOND_START: tl.constexpr = WIDTH + PASSTHROUGH - SECOND_WIDTH
    if first is not None:
        value_ptrs = first + tokens * first_stride + (columns - WIDTH)
    if PASSTHROUGH:
        total += tl.load(value_ptrs, token_mask & (columns >= WIDTH) & (columns < SECOND_START), 0)
    if second is not None:
        in_second = token_mask & (columns >= SECOND_START) & (columns < WIDTH + PASSTHROUGH)
        total += tl.load(second + tokens * second_stride + (columns - SECOND_START), in_second, 0)
    tl.store(
        out + tokens * (WIDTH + PASSTHROUGH) + columns, total, token_mask & (columns < WIDTH + PASSTHROUGH)
    )


def causal_conv1d(
    problem: ConvolutionProblem,
    values: Tensor,
    ring: Tensor,
    metadata: TokenMetadata,
    weight: Tensor,
    appended: tuple[Tensor, ...] = (),
) -> Tensor:
    num_tokens = len(values)
    first, second = (*appended, None, None)[:2]
    out = values.new_empty(num_tokens, problem.width + problem.passthrough)
    tokens = _TOKENS if num_tokens > _TOKENS else 1
    launch(
        _causal_conv1d,
        (ceil_div(num_tokens, tokens), ceil_div(out.shape[1], _BLOCK)),
        problem.device,
        values,
        ring,
        requests=metadata.requests,
        positions=metadata.positions,
        before=metadata.before,
        weight=weight,
        first=first,
        second=second,
        out=out,
        token_stride=values.stride(0),
        ring_stride=ring.stride(0),
        first_stride=None if first is None else first.stride(0),
        second_stride=None if second is None else second.stride(0),
        num_tokens=num_tokens,
        RING_LENGTH=problem.length,
        WIDTH=problem.width,
        PASSTHROUGH=problem.passthrough,
        SECOND_WIDTH=sum(problem.appends[1:]),
        KERNEL_SIZE=problem.kernel_size,
        DILATION=problem.dilation,
        TOKENS=tokens,
        BLOCK=_BLOCK,
        num_warps=2,
    )
    return out
