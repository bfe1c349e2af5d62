# SPDX-License-Identifier: Apache-2.0
"""The norm and RoPE of queries and keys, and the KV cache write, as one Triton kernel. Bound by memory.

A program takes several heads of one token, be they queries, keys or values, as two halves of [heads, HALF].
Under partial RoPE each half has its side of the rotated pairs, and then half of the other values.
"""

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.norm_rope.arithmetic import inverse_rms, load_cos_sin, rotate
from hostler_kernels.ops.norm_rope.reference import QKVRopeProblem
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_HEADS_PER_PROGRAM = 16


@kernel()
def _gains(is_query: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    gains = tl.where(is_query, q_weight, k_weight)
    if OFFSET != 0:
        gains = gains.to(tl.float32) + OFFSET
    return gains


@kernel()
def _qkv_rope(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin_cache: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    queries: tl.tensor,
    page_stride: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED_PAIRS: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    INPUT_HEADS: tl.constexpr,
    GATED: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    VALUES_FROM_KEYS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    in_head = pair < HALF
    mask = in_head & (head < HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    if ROTATED_PAIRS == HALF:
        in_rope = in_head
        dim = pair
        to_high = HALF
    else:
        in_rope = pair < ROTATED_PAIRS
        dim = pair + tl.where(in_rope, 0, ROTATED_PAIRS)
        to_high = tl.where(in_rope, ROTATED_PAIRS, HALF - ROTATED_PAIRS)
    input_head = head
    if VALUES_FROM_KEYS:
        input_head -= tl.where(head < HEADS + KV_HEADS, 0, KV_HEADS)
    if GATED:
        input_head += tl.minimum(head, HEADS)
    source = qkv + (token * INPUT_HEADS + input_head) * (2 * HALF) + dim
    slot = tl.load(slots + token, volatile=True).to(tl.int64)
    position = tl.load(positions + token, volatile=True)
    cos, sin = load_cos_sin(cos_sin_cache, position, pair, in_rope, 2 * ROTATED_PAIRS)
    if EPSILON is not None:
        q_low = tl.load(q_norm + dim, in_head, 0)
        q_high = tl.load(q_norm + to_high + dim, in_head, 0)
        k_low = tl.load(k_norm + dim, in_head, 0)
        k_high = tl.load(k_norm + to_high + dim, in_head, 0)
    pdl_wait(PDL)
    raw_low = tl.load(source, mask, 0)
    raw_high = tl.load(source + to_high, mask, 0)

    low = raw_low.to(tl.float32)
    high = raw_high.to(tl.float32)
    if EPSILON is not None:
        scale = inverse_rms(low * low + high * high, 2 * HALF, EPSILON)
        if NORMS_VALUES:
            raw_low = (low * scale).to(raw_low.dtype)
            raw_high = (high * scale).to(raw_low.dtype)
        low *= scale * _gains(is_query, q_low, k_low, NORM_OFFSET)
        high *= scale * _gains(is_query, q_high, k_high, NORM_OFFSET)
    is_rotated = head < HEADS + KV_HEADS
    new_low = tl.where(is_rotated, rotate(low, high, cos, sin, -1).to(raw_low.dtype), raw_low)
    new_high = tl.where(is_rotated, rotate(high, low, cos, sin, 1).to(raw_low.dtype), raw_high)

    query_ptrs = queries + (token * HEADS + head) * (2 * HALF) + dim
    tl.store(query_ptrs, new_low, mask & is_query)
    tl.store(query_ptrs + to_high, new_high, mask & is_query)
    # Values follow keys both in a row of qkv and in a cache block.
    cache_ptrs = (
        cache
        + slot // PAGE_SIZE * page_stride
        + ((head - HEADS) * PAGE_SIZE + slot % PAGE_SIZE) * (2 * HALF)
        + dim
    )
    is_cached = mask & (head >= HEADS) & (slot >= 0)
    tl.store(cache_ptrs, new_low, is_cached)
    tl.store(cache_ptrs + to_high, new_high, is_cached)


def qkv_rope(
    problem: QKVRopeProblem,
    qkv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
) -> Tensor:
    num_tokens = qkv.shape[0]
    half = problem.head_dim // 2
    queries = qkv.new_empty(num_tokens, problem.heads, problem.head_dim)
    launch(
        _qkv_rope,
        (num_tokens, ceil_div(problem.heads + 2 * problem.kv_heads, _HEADS_PER_PROGRAM)),
        problem.device,
        qkv,
        cache,
        positions,
        slots,
        cos_sin_cache,
        q_norm,
        k_norm,
        queries,
        page_stride=cache.stride(0),
        EPSILON=problem.norm_epsilon,
        HEADS=problem.heads,
        KV_HEADS=problem.kv_heads,
        HALF=half,
        ROTATED_PAIRS=(problem.rotary_dim or problem.head_dim) // 2,
        NORM_OFFSET=problem.norm_offset,
        INPUT_HEADS=sum(problem.input_heads),
        GATED=problem.gated,
        NORMS_VALUES=problem.norms_values,
        VALUES_FROM_KEYS=problem.values_from_keys,
        PAGE_SIZE=problem.block_size,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=next_power_of_two(half),
    )
    return queries
