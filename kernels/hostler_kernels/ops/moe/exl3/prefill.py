# SPDX-License-Identifier: Apache-2.0
"""EXL3 experts for many tokens: a launch for each bit width, in tiles that decode a weight once for many.

The pipelined routes rotate the tokens inside the GEMM, and keep the down projection's sums in float16. The
serial route, which steps in for them, has a pass for each rotation and keeps all sums in float32.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.gemm.align.expert_lists import slice_assignments, sort_by_expert
from hostler_kernels.gemm.align.row_tiles import tile_table_shape, tiles_by_expert
from hostler_kernels.gemm.exl3.passes import (
    Coding,
    Matrix,
    exl3_gemm,
    exl3_wgmma,
    hadamard_accumulate,
    hadamard_activation,
    hadamard_inputs,
    hadamard_outputs,
)
from hostler_kernels.gemm.wgmma.plan import WgmmaTile
from hostler_kernels.ops.moe.exl3.reference import PIPELINED_TILE_M, SERIAL_TILE_M, EXL3ExpertsProblem
from hostler_kernels.runtime.arena import TensorType, bytes_for
from hostler_kernels.runtime.cuda.program import aligned_contiguous


class _Weights(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def activation_scales(self) -> list[Tensor]:
        return [self.gate.output_scales, self.up.output_scales, self.down.input_scales]


def _serial_scratch(problem: EXL3ExpertsProblem, num_tokens: int) -> list[TensorType]:
    """The table of tiles, the gate and up sums, the down projection's inputs, and its sums."""
    assignments = num_tokens * problem.top_k
    hidden, intermediate = problem.padded_sizes
    return [
        (tile_table_shape(assignments, problem.num_experts, SERIAL_TILE_M), torch.int32),
        ((2, problem.slices, 1, assignments, intermediate), torch.float32),
        ((1, problem.slices, assignments, intermediate), torch.float16),
        ((1, problem.slices, 1, assignments, hidden), torch.float32),
    ]


def _reserve_arena(problem: EXL3ExpertsProblem, x: Tensor) -> int:
    """Every route gets the bytes that the serial one needs for `arena_rows` tokens. Returns their number."""
    size = bytes_for(_serial_scratch(problem, problem.arena_rows))
    problem.arena.reserve(size, x.device)
    return size


def exl3_experts_serial(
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
    """A batch that is larger than the arena goes through it a slice of tokens at a time."""
    device = problem.device
    weights = _Weights(Matrix(*gate), Matrix(*up), Matrix(*down))
    scales = weights.activation_scales
    _reserve_arena(problem, x)
    out = torch.empty_like(x)
    for first in range(0, len(x), problem.arena_rows):
        tokens = slice(first, first + problem.arena_rows)
        ids = topk_ids[tokens]
        table, up_sums, activated, down_sums = problem.arena.views(_serial_scratch(problem, len(ids)))
        gemm = partial(exl3_gemm, device, tiles=tiles_by_expert(device, ids, problem.num_experts, table))
        inputs = down_sums.view(torch.float16).view(2, problem.slices, ids.numel(), -1)
        hadamard_inputs(device, x[tokens], [each.input_scales for each in weights[:2]], inputs, experts=ids)
        gemm(inputs, weights[:2], up_sums, coding=Coding.of(problem.formats[:2]))
        hadamard_activation(device, up_sums, ids, scales, activated, problem.activation, gate_up_bias)
        gemm(activated, weights[2:], down_sums, coding=Coding.of(problem.formats[2:]))
        hadamard_outputs(
            device,
            down_sums,
            weights.down.output_scales,
            out[tokens],
            topk_ids=ids,
            topk_weights=topk_weights[tokens],
            bias=down_bias,
        )
    return out


def _pipelined_scratch(problem: EXL3ExpertsProblem, assignments: int) -> list[TensorType]:
    """The assignments' experts and tokens, the down projection's inputs, and room for either GEMM's sums."""
    hidden, intermediate = problem.padded_sizes
    return [
        ((2, assignments), torch.int32),
        ((1, problem.slices, assignments, intermediate), torch.float16),
        ((problem.slices * assignments * max(4 * intermediate, hidden),), torch.float16),
    ]


def _pipelined(
    tile: WgmmaTile,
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
    """A batch larger than the arena goes through it a few experts at a time, so each is decoded once."""
    device = problem.device
    weights = _Weights(Matrix(*gate), Matrix(*up), Matrix(*down))
    scales = weights.activation_scales
    hidden, intermediate = problem.padded_sizes
    # The arena pads no tensor of 32 assignments, so a multiple of those takes that multiple of their bytes.
    capacity = 32 * (_reserve_arena(problem, x) // bytes_for(_pipelined_scratch(problem, 32)))
    capacity = max(capacity, problem.arena_rows * problem.top_k)
    x = aligned_contiguous(x)
    out = torch.empty_like(x)
    by_expert = sort_by_expert(device, topk_ids, problem.num_experts)
    total = None
    for first in range(0, topk_ids.numel(), capacity):
        count = min(capacity, topk_ids.numel() - first)
        routing, activated, sums = problem.arena.views(_pipelined_scratch(problem, count))
        rows = problem.slices * count
        up_sums = sums[: 4 * rows * intermediate].view(torch.float32).view(2, problem.slices, 1, count, -1)
        down_sums = sums[: rows * hidden].view(1, problem.slices, 1, count, -1)
        part = slice_assignments(device, topk_ids, by_expert, first, routing)
        gemm = partial(exl3_wgmma, device, tile=tile, by_expert=part.by_expert)
        gemm(x, weights[:2], up_sums, coding=Coding.of(problem.formats[:2]), tokens=part.tokens)
        hadamard_activation(
            device, up_sums, part.experts, scales, activated, problem.activation, gate_up_bias
        )
        gemm(activated, weights[2:], down_sums, coding=Coding.of(problem.formats[2:]))
        total = hadamard_accumulate(
            device,
            down_sums,
            weights.down.output_scales,
            out,
            k=intermediate,
            part=part,
            topk_weights=topk_weights,
            earlier=total,
            is_last=first + count == topk_ids.numel(),
            bias=down_bias,
        )
    return out


_TILE = WgmmaTile(PIPELINED_TILE_M, n_tiles=2, ctas_per_sm=1)
exl3_experts_warpgroup = partial(_pipelined, _TILE)
exl3_experts_mma = partial(_pipelined, _TILE._replace(wgmma=False))
