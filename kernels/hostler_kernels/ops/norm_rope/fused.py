# SPDX-License-Identifier: Apache-2.0
"""The norm and RoPE in Triton. A program takes several heads of one token, as [BLOCK_HEADS, BLOCK].

Each value loads and norms its RoPE partner too. Bound by memory, and for a few tokens by the launch.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.norm_rope.arithmetic import find_partners, inverse_rms, load_cos_sin, rotate
from hostler_kernels.ops.norm_rope.reference import Norm, NormRopeProblem, Rope
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_VALUES_PER_PROGRAM = 2048


@kernel()
def load_gains(weight: tl.tensor, dims: tl.tensor, mask: tl.tensor, WEIGHT_OFFSET: tl.constexpr) -> tl.tensor:
    gains = tl.full(mask.shape, 1, tl.float32)
    if weight is not None:
        gains = tl.load(weight + dims, mask, 0).to(tl.float32) + WEIGHT_OFFSET
    return gains


@kernel()
def _normed(
    values: tl.tensor,
    dims: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    NORM_SIZE: tl.constexpr,
) -> tl.tensor:
    """Norms the values whose dims lie below NORM_SIZE, and leaves the others."""
    if NORM_SIZE:
        result = (values - mean) * scale * gains
        if bias is not None:
            result += tl.load(bias + dims, (dims >= 0) & (dims < NORM_SIZE), 0).to(tl.float32)
        values = tl.where(dims < NORM_SIZE, result, values)
    return values


@kernel()
def norm_and_rotate(
    source: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    gains: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    position: tl.tensor,
    cos_sin_cache: tl.tensor,
    NORM_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [heads, dims] of the heads that start at `source`. `gains` is from `load_gains`."""
    values = tl.load(source + dims, mask, 0).to(tl.float32)
    if ROPE_SIZE:  # These loads come first, so that they travel during the norm's sums.
        in_rope, partners, pair, sign = find_partners(dims, ROPE_OFFSET, ROPE_SIZE, INTERLEAVED)
        other = tl.load(source + partners, mask & in_rope, 0).to(tl.float32)
        other_gains = load_gains(weight, partners, mask & in_rope & (partners < NORM_SIZE), WEIGHT_OFFSET)
        cos, sin = load_cos_sin(cos_sin_cache, position, pair, None, ROPE_SIZE)
    mean = 0.0
    scale = 1.0
    if NORM_SIZE:
        if bias is not None:
            mean = tl.sum(tl.where(dims < NORM_SIZE, values, 0), 1)[:, None] / NORM_SIZE
        centered = tl.where(dims < NORM_SIZE, values - mean, 0)
        scale = inverse_rms(centered * centered, NORM_SIZE, EPSILON)
    result = _normed(values, dims, mean, scale, gains, bias, NORM_SIZE)
    if ROPE_SIZE:
        other = _normed(other, partners, mean, scale, other_gains, bias, NORM_SIZE)
        result = tl.where(in_rope, rotate(result, other, cos, sin, SIGN * sign), result)
    return result


@kernel()
def _norm_rope(
    heads: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    gate_token_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NORM_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    BY_HEAD: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
    SILU_GATE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    mask = (head < HEADS) & (dims < HEAD_DIM)
    source = heads + token * token_stride + head * head_stride
    if weight is not None:
        weight += tl.minimum(head, HEADS - 1) * (NORM_SIZE if BY_HEAD else 0)
    gains = load_gains(weight, dims, mask & (dims < NORM_SIZE), WEIGHT_OFFSET)
    pdl_wait(PDL)
    position = tl.load(positions + token) if ROPE_SIZE else None
    result = norm_and_rotate(
        source, dims, mask, gains, weight, bias, position, cos_sin_cache,
        NORM_SIZE, EPSILON, WEIGHT_OFFSET, ROPE_OFFSET, ROPE_SIZE, INTERLEAVED, SIGN,
    )  # fmt: skip
    if gates is not None:
        logits = tl.load(gates + token * gate_token_stride + head * gate_head_stride + dims, mask, 0)
        result *= tl.sigmoid(logits.to(tl.float32))
        if SILU_GATE:
            result *= logits.to(tl.float32)
    tl.store(out + (token * HEADS + head) * HEAD_DIM + dims, result, mask)


def norm_rope(
    problem: NormRopeProblem,
    heads: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    positions: Tensor | None,
    cos_sin_cache: Tensor | None,
    gates: Tensor | None,
) -> Tensor:
    norm = problem.norm or Norm(size=0, epsilon=0)
    rope = problem.rope or Rope(offset=0, size=0, interleaved=False)
    out = heads.new_empty(heads.shape)
    block = next_power_of_two(problem.head_dim)
    block_heads = min(next_power_of_two(problem.heads), max(1, _VALUES_PER_PROGRAM // block))
    gate_strides = (heads if gates is None else gates).stride()
    launch(
        _norm_rope,
        (len(heads), ceil_div(problem.heads, block_heads)),
        problem.device,
        heads,
        weight,
        bias,
        positions,
        cos_sin_cache,
        gates,
        out,
        token_stride=heads.stride(0),
        head_stride=heads.stride(1),
        gate_token_stride=gate_strides[0],
        gate_head_stride=gate_strides[1],
        HEADS=problem.heads,
        HEAD_DIM=problem.head_dim,
        NORM_SIZE=norm.size,
        EPSILON=norm.epsilon,
        WEIGHT_OFFSET=norm.offset,
        BY_HEAD=norm.by_head,
        ROPE_OFFSET=rope.offset,
        ROPE_SIZE=rope.size,
        INTERLEAVED=rope.interleaved,
        SIGN=-1 if rope.inverse else 1,
        SILU_GATE=problem.silu_gate,
        BLOCK_HEADS=block_heads,
        BLOCK=block,
        num_warps=min(16, max(1, block_heads * block // 512)),
    )
    return out
