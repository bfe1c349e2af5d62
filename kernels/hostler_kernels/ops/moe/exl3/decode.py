# SPDX-License-Identifier: Apache-2.0
"""EXL3 experts for a few tokens, in two launches that also hold the rotations, the activation and the sum.

Each launch serves every bit width. `thin_product.cuh` describes their product.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.exl3 import CODEBOOK_TYPES
from hostler_kernels.gemm.activation import activation_bits
from hostler_kernels.gemm.align.row_tiles import max_tiles, tile_table_shape, tiles_by_expert
from hostler_kernels.gemm.exl3.passes import Coding, Matrix
from hostler_kernels.ops.moe.exl3.reference import DECODE_TILE_M, EXL3ExpertsProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Constant, Program, aligned_contiguous
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_WARPS = 4
_CTAS_PER_SM = 4  # that the kernels' registers leave room for, at least
_UNSORTED = (64, 256)  # A thread block searches for its assignments among at most one of these many.


class _Product(NamedTuple):
    program: Program
    splits: int  # of K


def _padding(device: Device, ctas_per_sm: int, own_bytes: int) -> int:
    """The shared memory that keeps one more thread block off an SM.

    A launch that starts early would otherwise pile a small grid on the SMs that fall free first.
    """
    return max(0, device.real.shared_memory // (ctas_per_sm + 1) - own_bytes) if device.uses_pdl else 0


def _max_unsorted(assignments: int) -> int:
    """Returns 0 if the assignments must be sorted."""
    return next((most for most in _UNSORTED if assignments <= most), 0)


@functools.cache
def _plan(
    source: str,
    device: Device,
    coding: Coding,
    *,
    assignments: int,
    num_experts: int,
    matrices: int,
    n: int,
    k: int,
    **constants: Constant,
) -> _Product:
    """Plans the product with an expert's `matrices` of [k, n], which count each slice."""
    segments = k // 128
    ctas_per_split = max_tiles(assignments, num_experts, DECODE_TILE_M) * matrices * n // 128
    # A warp takes two segments, unless that leaves the device short of thread blocks.
    is_ample = ctas_per_split * (segments // (2 * _WARPS)) >= 2 * device.num_sms
    warp_segments = 2 if is_ample else 1
    splits = ceil_div(segments, _WARPS * warp_segments)
    ctas_per_sm = ceil_div(ctas_per_split * splits, device.real.num_sms)
    is_one_wave = ctas_per_sm <= _CTAS_PER_SM
    stages = 4 if is_one_wave else 2  # Fewer warps need longer rings to keep the memory busy.
    own_bytes = _WARPS * (stages * 128 * coding.half_bits[-1] + DECODE_TILE_M * 276)  # of WarpMemory
    program = Program.of(
        source,
        32 * _WARPS,
        _padding(device, ctas_per_sm, own_bytes) if is_one_wave else 0,
        Codebook=CODEBOOK_TYPES[coding.codebook],
        HALF_BITS_MASK=sum(1 << each for each in coding.half_bits),
        MAX_HALF_BITS=coding.half_bits[-1],
        EXPERTS=num_experts,
        K=k,
        N=n,
        TILE_M=DECODE_TILE_M,
        MAX_UNSORTED=_max_unsorted(assignments),
        SPLITS=splits,
        WARP_SEGMENTS=warp_segments,
        STAGES=stages,
        CTAS_PER_SM=_CTAS_PER_SM,
        **constants,
    )
    return _Product(program, splits)


def exl3_experts_decode(
    problem: EXL3ExpertsProblem,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate: Packed,
    up: Packed,
    down: Packed,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    device = problem.device
    slices = problem.slices
    hidden, intermediate = problem.padded_sizes
    down_matrix = Matrix(*down)
    assignments = topk_ids.numel()
    bucket = next_power_of_two(len(x)) * problem.top_k
    plan = functools.partial(
        _plan,
        assignments=bucket,
        num_experts=problem.num_experts,
        Input=problem.dtype,
        TOP_K=problem.top_k,
        SLICES=slices,
    )
    routing = topk_ids
    num_tiles = assignments
    if not _max_unsorted(bucket):
        routing = topk_ids.new_empty(tile_table_shape(assignments, problem.num_experts, DECODE_TILE_M))
        num_tiles = tiles_by_expert(device, topk_ids, problem.num_experts, routing).num_tiles
    # There are enough for the whole window, so that they never move once a graph holds their address.
    token_segments = max(problem.top_k * slices * intermediate, hidden) // 128
    counters = problem.arena.counters(max(len(x), problem.decode_window) * token_segments, x.device)

    program, splits = plan(
        "ops/moe/exl3/exl3_thin_up.cu",
        device,
        Coding.of(problem.formats[:2]),
        matrices=2 * slices,
        n=intermediate,
        k=hidden,
        HIDDEN_SIZE=problem.hidden_size,
        SIZE=problem.intermediate_size // slices,
        HAS_BIAS=gate_up_bias is not None,
        **activation_bits(problem.activation),
    )
    sums = x.new_empty(2, slices, splits, assignments, intermediate, dtype=torch.float32)
    activated = x.new_empty(slices, assignments, intermediate, dtype=torch.float16)
    launch_program(
        program,
        (intermediate // 128, 2 * slices * splits, num_tiles),
        device,
        aligned_contiguous(x),
        routing,
        *gate,
        *up,
        down_matrix.input_scales,
        gate_up_bias,
        sums,
        counters,
        activated,
        assignments,
    )

    program, splits = plan(
        "ops/moe/exl3/exl3_thin_down.cu",
        device,
        Coding.of(problem.formats[2:]),
        matrices=slices,
        n=hidden,
        k=intermediate,
        SIZE=problem.hidden_size,
        HAS_BIAS=down_bias is not None,
    )
    parts = x.new_empty(assignments, slices * splits, hidden, dtype=torch.float32)
    out = x.new_empty(x.shape)
    launch_program(
        program,
        (hidden // 128, slices * splits, num_tiles),
        device,
        activated,
        routing,
        topk_weights,
        down_matrix.words,
        down_matrix.output_scales,
        down_matrix.table,
        down_bias,
        parts,
        counters,
        out,
        assignments,
    )
    return out
