# SPDX-License-Identifier: Apache-2.0
"""MLA's absorbed products in Triton, on a grid of [tiles of outputs, heads, tiles of tokens].

For a few tokens a program holds all of its weights, which it loads while the kernel before it still runs.
Bound by memory, and for a few tokens by the launch.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.mla_stages.reference import AbsorbProblem, HeadsProblem, new_queries
from hostler_kernels.ops.norm_rope.fused import norm_and_rotate
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_FEW_TOKENS = 32
_HELD_BYTES = 32 << 10  # of weights, in a program of a few tokens
_MAX_REGISTERS = 128  # Told of no limit, ptxas takes so few that a program loads in four rounds.
_MAX_PREFETCHED_BYTES = 8 << 20  # More would delay attention's own reads.


@kernel()
def _prefetch(weights: tl.tensor, BYTES: tl.constexpr) -> None:
    """One thread starts to bring that many bytes into the L2 cache. It needs sm_90 or later."""
    tl.inline_asm_elementwise(
        """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r",
        [weights, tl.full([], BYTES, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@kernel("num_tokens")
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
    positions: tl.tensor | None = None,
    cos_sin_cache: tl.tensor | None = None,
    ROPE_SIZE: tl.constexpr = 0,
    BLOCK_ROPE: tl.constexpr = 0,
    INTERLEAVED: tl.constexpr = False,
    BY_HEAD: tl.constexpr = False,
    PREFETCHED: tl.constexpr = 0,
) -> None:
    """[tokens, HEADS, K + ROPE_SIZE] -> [tokens, HEADS, N + ROPE_SIZE]. The strides are those of `matrices`.

    One more tile of outputs rotates the RoPE part. Each of the others prefetches PREFETCHED of the weights
    that follow its head's.
    """
    head = tl.program_id(1)
    tokens = tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = tokens < num_tokens
    rows = x + (tokens * HEADS + head) * (K + ROPE_SIZE)
    out_rows = out + (head * num_tokens + tokens if BY_HEAD else tokens * HEADS + head) * (N + ROPE_SIZE)
    if tl.program_id(0) * BLOCK_N < N:
        inputs = tl.arange(0, BLOCK_K)
        outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        weight_ptrs = matrices + head * HEAD_STRIDE + inputs[:, None] * INPUT_STRIDE + outputs * OUTPUT_STRIDE
        if BLOCK_K >= K:
            weights = tl.load(weight_ptrs, (inputs < K)[:, None] & (outputs < N), 0)
            pdl_wait(PDL)
            values = tl.load(rows[:, None] + inputs, mask[:, None] & (inputs < K), 0)
            sums = tl.dot(values, weights, input_precision="ieee")
        else:
            pdl_wait(PDL)
            sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for first in range(0, K, BLOCK_K):
                has_weight = (first + inputs < K)[:, None] & (outputs < N)
                weights = tl.load(weight_ptrs + first * INPUT_STRIDE, has_weight, 0)
                values = tl.load(rows[:, None] + first + inputs, mask[:, None] & (first + inputs < K), 0)
                sums = tl.dot(values, weights, sums, input_precision="ieee")
        tl.store(out_rows[:, None] + outputs, sums, mask[:, None] & (outputs < N))
        if PREFETCHED:
            following = matrices + head * HEAD_STRIDE + K * INPUT_STRIDE + tl.program_id(0) * PREFETCHED
            _prefetch(following, PREFETCHED * matrices.dtype.element_ty.primitive_bitwidth // 8)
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
    return _Tile(16, outputs, inputs, warps=4, stages=1)


def _launch(
    problem: HeadsProblem,
    x: Tensor,
    matrices: Tensor,
    out: Tensor,
    *,
    has_rope_part: bool = False,
    prefetched: int = 0,
    **options: object,
) -> Tensor:
    """`matrices` is [heads, k, n]. In memory, `prefetched` weights follow each of them."""
    _, k, n = matrices.shape
    tile = _choose_tile(problem, len(x), k, n)
    grid = (ceil_div(n, tile.outputs) + has_rope_part, problem.heads, ceil_div(len(x), tile.tokens))
    if prefetched and len(x) <= min(tile.tokens, _FEW_TOKENS):
        options["PREFETCHED"] = prefetched // ceil_div(n, tile.outputs) // 8 * 8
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
        maxnreg=_MAX_REGISTERS if len(x) <= _FEW_TOKENS else None,
    )
    return out


def absorb(
    problem: AbsorbProblem,
    queries: Tensor,
    kv_up: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
) -> Tensor:
    """Attention leaves memory idle, so for a few tokens it also starts to load W_UV."""
    values = problem.value_dim * problem.latent_dim
    is_small = problem.heads * values * kv_up.itemsize <= _MAX_PREFETCHED_BYTES
    prefetches = is_small and problem.device.uses_pdl and problem.latent_dim % 8 == 0
    return _launch(
        problem,
        queries.contiguous(),
        kv_up[:, : problem.nope_dim],
        new_queries(problem, queries),
        has_rope_part=problem.rope_dim > 0,
        prefetched=values if prefetches else 0,
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        ROPE_SIZE=problem.rope_dim,
        BLOCK_ROPE=next_power_of_two(problem.rope_dim),
        INTERLEAVED=problem.rope is not None and problem.rope.interleaved,
        BY_HEAD=problem.by_head,
    )


def head_values(problem: HeadsProblem, latents: Tensor, kv_up: Tensor) -> Tensor:
    out = latents.new_empty(len(latents), problem.heads, problem.value_dim)
    return _launch(problem, latents.contiguous(), kv_up[:, problem.nope_dim :].mT, out)
