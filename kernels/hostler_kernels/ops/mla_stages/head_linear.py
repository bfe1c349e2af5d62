# SPDX-License-Identifier: Apache-2.0
"""MLA's absorbed products in Triton, on a grid of [tiles of outputs, heads, tiles of tokens].

For a few tokens a program holds all of its weights, which it loads while the kernel before it still runs.
Bound by memory, and for a few tokens by the launch.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.mla_stages.reference import AbsorbProblem, HeadsProblem, ValuesProblem, new_queries
from hostler_kernels.ops.norm_rope.fused import norm_and_rotate
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_FEW_TOKENS = 32
_HELD_BYTES = 32 << 10  # of weights, in a program of a few tokens
_PREFETCHED_BYTES = 16 << 20  # of the weights that follow attention


@kernel()
def _load_inputs(
    rows: tl.tensor,
    lse_ptrs: tl.tensor,
    mask: tl.tensor,
    inputs: tl.tensor,
    part_stride: tl.tensor,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> tl.tensor:
    """Returns [tokens, inputs]. Several PARTS are merged by their LSE, and rounded as in `merge_by_lse`."""
    ptrs = rows[:, None] + inputs[None, :]
    has_value = mask[:, None] & (inputs < K)[None, :]
    if PARTS == 1:
        result = tl.load(ptrs, has_value, 0)
    else:
        parts = tl.arange(0, BLOCK_PARTS)[:, None, None]
        lse_stride = part_stride * rows.dtype.element_ty.primitive_bitwidth // 32
        lse = tl.load(lse_ptrs[None, :, None] + parts * lse_stride, mask[None, :, None] & (parts < PARTS), 0)
        results = tl.load(ptrs[None] + parts * part_stride, has_value[None] & (parts < PARTS), 0)
        lse = tl.where(parts < PARTS, lse, float("-inf"))
        weights = tl.exp2(lse - tl.max(lse, 0)[None])
        result = tl.sum(results.to(tl.float32) * (weights / tl.sum(weights, 0)[None]), 0)
    return result


@kernel()
def _prefetch_share(weights: tl.tensor, share_bytes: tl.tensor) -> None:
    """One thread of each program starts to bring its share into the L2 cache. It needs sm_90 or later."""
    row = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    program = row * tl.num_programs(0) + tl.program_id(0)
    tl.inline_asm_elementwise(
        """{ .reg .pred first; mov.u32 $0, %tid.x;
        setp.eq.u32 first, $0, 0; setp.ne.and.u32 first, $2, 0, first;
        @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r",
        [weights + program * share_bytes, share_bytes],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@kernel("num_tokens", "share_bytes")
def _head_linear(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
    lse: tl.tensor | None = None,
    PARTS: tl.constexpr = 1,
    BLOCK_PARTS: tl.constexpr = 1,
    PART_STRIDE: tl.constexpr = 0,
    positions: tl.tensor | None = None,
    cos_sin_cache: tl.tensor | None = None,
    ROPE_SIZE: tl.constexpr = 0,
    BLOCK_ROPE: tl.constexpr = 0,
    INTERLEAVED: tl.constexpr = False,
    BY_HEAD: tl.constexpr = False,
    upcoming: tl.tensor | None = None,
    share_bytes: tl.tensor | None = None,
) -> None:
    """[tokens, HEADS, K + ROPE_SIZE] -> [tokens, HEADS, N + ROPE_SIZE]. The strides are those of `matrices`.

    One more tile of outputs rotates the RoPE part. The PARTS lie PART_STRIDE values for each token apart.
    """
    head = tl.program_id(1)
    tokens = tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = tokens < num_tokens
    rows = x + (tokens * HEADS + head) * (K + ROPE_SIZE)
    lse_ptrs = lse + tokens * HEADS + head if PARTS > 1 else None
    part_stride = num_tokens * PART_STRIDE
    out_rows = out + (head * num_tokens + tokens if BY_HEAD else tokens * HEADS + head) * (N + ROPE_SIZE)
    if tl.program_id(0) * BLOCK_N < N:
        inputs = tl.arange(0, BLOCK_K)
        outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        weight_ptrs = matrices + head * HEAD_STRIDE + inputs[:, None] * INPUT_STRIDE + outputs * OUTPUT_STRIDE
        if BLOCK_K >= K:
            weights = tl.load(weight_ptrs, (inputs < K)[:, None] & (outputs < N), 0)
            pdl_wait(PDL)
            values = _load_inputs(rows, lse_ptrs, mask, inputs, part_stride, K, PARTS, BLOCK_PARTS)
            sums = tl.dot(values.to(weights.dtype), weights, input_precision="ieee")
        else:
            pdl_wait(PDL)
            sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for first in range(0, K, BLOCK_K):
                has_weight = (first + inputs < K)[:, None] & (outputs < N)
                weights = tl.load(weight_ptrs + first * INPUT_STRIDE, has_weight, 0)
                values = _load_inputs(
                    rows, lse_ptrs, mask, first + inputs, part_stride, K, PARTS, BLOCK_PARTS
                )
                sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
        tl.store(out_rows[:, None] + outputs, sums, mask[:, None] & (outputs < N))
    elif ROPE_SIZE:
        dims = tl.arange(0, BLOCK_ROPE)[None, :]
        has_value = mask[:, None] & (dims < ROPE_SIZE)
        pdl_wait(PDL)
        ROTATED: tl.constexpr = 0 if cos_sin_cache is None else ROPE_SIZE
        position = tl.load(positions + tokens, mask, 0)[:, None]
        rotated = norm_and_rotate(
            rows[:, None] + K, dims, has_value, None, None, None, position, cos_sin_cache,
            0, 0.0, 0.0, 0, ROTATED, INTERLEAVED, 1,
        )  # fmt: skip
        tl.store(out_rows[:, None] + N + dims, rotated, has_value)
    if upcoming is not None:
        _prefetch_share(upcoming, share_bytes)


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _choose_tile(problem: HeadsProblem, num_tokens: int, k: int, n: int) -> _Tile:
    itemsize = problem.dtype.itemsize
    whole_k = max(16, next_power_of_two(k))
    whole_n = max(16, next_power_of_two(n))
    if num_tokens > _FEW_TOKENS:
        return _Tile(64, min(128, whole_n), min(128 // itemsize, whole_k), warps=4, stages=3)
    inputs = min(whole_k, _HELD_BYTES // (32 * itemsize))
    outputs = min(whole_n, _HELD_BYTES // (inputs * itemsize))
    if isinstance(problem, ValuesProblem) and problem.ranks > 1:  # A program holds every rank's part.
        return _Tile(min(4, next_power_of_two(num_tokens)), outputs, inputs, warps=4, stages=1)
    return _Tile(16, outputs, inputs, warps=4, stages=1)


def _launch(
    problem: HeadsProblem,
    x: Tensor,
    matrices: Tensor,
    out: Tensor,
    *,
    has_rope_part: bool = False,
    upcoming: Tensor | None = None,
    **options: object,
) -> Tensor:
    """`matrices` is [heads, k, n]."""
    _, k, n = matrices.shape
    tile = _choose_tile(problem, len(x), k, n)
    grid = (ceil_div(n, tile.outputs) + has_rope_part, problem.heads, ceil_div(len(x), tile.tokens))
    if upcoming is not None and len(x) <= _FEW_TOKENS and problem.device.uses_pdl:
        share_vecs = min(upcoming.nbytes, _PREFETCHED_BYTES) // (16 * math.prod(grid))
        options |= {"upcoming": upcoming, "share_bytes": 16 * share_vecs}
    launch(
        _head_linear,
        grid,
        problem.device,
        x,
        matrices,
        out,
        len(x),
        HEADS=problem.heads,
        K=k,
        N=n,
        HEAD_STRIDE=matrices.stride(0),
        INPUT_STRIDE=matrices.stride(1),
        OUTPUT_STRIDE=matrices.stride(2),
        BLOCK_M=tile.tokens,
        BLOCK_N=tile.outputs,
        BLOCK_K=tile.inputs,
        **options,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def absorb(
    problem: AbsorbProblem,
    queries: Tensor,
    kv_up: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    upcoming: Tensor | None = None,
) -> Tensor:
    return _launch(
        problem,
        queries.contiguous(),
        kv_up[:, : problem.nope_dim],
        new_queries(problem, queries),
        has_rope_part=problem.rope_dim > 0,
        upcoming=upcoming,
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        ROPE_SIZE=problem.rope_dim,
        BLOCK_ROPE=next_power_of_two(problem.rope_dim),
        INTERLEAVED=problem.rope is not None and problem.rope.interleaved,
        BY_HEAD=problem.by_head,
    )


def head_values(problem: ValuesProblem, latents: Tensor, kv_up: Tensor, lse: Tensor | None = None) -> Tensor:
    matrices = kv_up[:, problem.nope_dim :].mT
    out = kv_up.new_empty(len(latents), problem.heads, problem.value_dim)
    if lse is None:
        return _launch(problem, latents.contiguous(), matrices, out)
    return _launch(
        problem,
        latents,
        matrices,
        out,
        lse=lse,
        PARTS=problem.ranks,
        BLOCK_PARTS=next_power_of_two(problem.ranks),
        PART_STRIDE=problem.heads * (problem.latent_dim + lse.itemsize // latents.itemsize),
    )
