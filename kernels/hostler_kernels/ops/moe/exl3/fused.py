# SPDX-License-Identifier: Apache-2.0
"""EXL3 experts on a GPU. All routes run the passes of gemm/exl3/passes.py, and differ in their GEMMs.

Decode takes one launch for all bit widths, in small tiles, with K split to fill the device. Prefill takes a
launch for each bit width, in tall tiles, so that a weight is decoded once for 64 assignments or more.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.exl3 import MixedEXL3
from hostler_kernels.formats.weight_layout import padded
from hostler_kernels.gemm.align.expert_lists import slice_assignments, sort_by_expert
from hostler_kernels.gemm.align.row_tiles import tile_per_assignment, tile_table_shape, tiles_by_expert
from hostler_kernels.gemm.exl3.passes import (
    Trellises,
    choose_splits,
    exl3_gemm,
    exl3_wgmma,
    hadamard_accumulate,
    hadamard_activation,
    hadamard_inputs,
    hadamard_outputs,
)
from hostler_kernels.gemm.wgmma.plan import WgmmaTile
from hostler_kernels.ops.moe.exl3.reference import (
    DECODE_TILE_M,
    MMA_TILE_M,
    PREFILL_TILE_M,
    EXL3ExpertsProblem,
)
from hostler_kernels.runtime.arena import TensorType, bytes_for
from hostler_kernels.runtime.rounding import next_power_of_two


class _Matrix(NamedTuple):
    """The tensors of a MixedEXL3 matrix."""

    words: Tensor
    input_scales: Tensor
    output_scales: Tensor
    table: Tensor


class _Weights(NamedTuple):
    gate: _Matrix
    up: _Matrix
    down: _Matrix
    gate_up_bias: Tensor | None


class _Scratch(NamedTuple):
    routing: Tensor  # int32: the table of tiles, or the experts and tokens of a slice of the assignments
    up_sums: Tensor  # [2, slices, splits, assignments, intermediate size] in float32
    intermediate: Tensor  # [1, slices, assignments, intermediate size] in float16
    down_sums: Tensor  # [1, slices, splits, assignments, hidden size]; first it holds the transformed inputs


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
    weights = _Weights(_Matrix(*gate), _Matrix(*up), _Matrix(*down), gate_up_bias)
    num_tokens = x.shape[0]
    hidden, intermediate = _padded_sizes(problem)
    num_tiles = min(next_power_of_two(num_tokens) * problem.top_k, problem.num_experts) * problem.slices
    types = _scratch_types(
        problem,
        num_tokens,
        tile_table_shape(topk_ids.numel(), problem.num_experts, DECODE_TILE_M),
        up_splits=choose_splits(
            device, num_tiles=2 * num_tiles, tile_m=DECODE_TILE_M, n=intermediate, k=hidden
        ),
        down_splits=choose_splits(
            device, num_tiles=num_tiles, tile_m=DECODE_TILE_M, n=hidden, k=intermediate
        ),
    )
    scratch = _Scratch(*(x.new_empty(shape, dtype=dtype) for shape, dtype in types))
    if num_tokens == 1:  # a token's experts all differ, so there is nothing to sort
        tiles = tile_per_assignment(topk_ids, DECODE_TILE_M)
    else:
        tiles = tiles_by_expert(device, topk_ids, problem.num_experts, scratch.routing)
    out = torch.empty_like(x)
    _project(
        problem,
        x,
        weights,
        scratch,
        gemm=partial(exl3_gemm, tiles=tiles),
        experts=topk_ids,
        in_one_launch=True,
    )
    hadamard_outputs(
        device,
        scratch.down_sums,
        weights.down.output_scales,
        out,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        bias=down_bias,
    )
    return out


def exl3_experts_prefill(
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

    def table_shape(num_tokens: int) -> tuple[int, int]:
        return tile_table_shape(num_tokens * problem.top_k, problem.num_experts, PREFILL_TILE_M)

    weights = _Weights(_Matrix(*gate), _Matrix(*up), _Matrix(*down), gate_up_bias)
    out = torch.empty_like(x)
    for tokens, scratch in _arena_slices(problem, x, table_shape):
        ids = topk_ids[tokens]
        tiles = tiles_by_expert(problem.device, ids, problem.num_experts, scratch.routing)
        _project(problem, x[tokens], weights, scratch, gemm=partial(exl3_gemm, tiles=tiles), experts=ids)
        hadamard_outputs(
            problem.device,
            scratch.down_sums,
            weights.down.output_scales,
            out[tokens],
            topk_ids=ids,
            topk_weights=topk_weights[tokens],
            bias=down_bias,
        )
    return out


def _prefill_by_expert(
    choose: Callable[[EXL3ExpertsProblem, int], WgmmaTile],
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
    weights = _Weights(_Matrix(*gate), _Matrix(*up), _Matrix(*down), gate_up_bias)
    out = torch.empty_like(x)
    tile = choose(problem, next_power_of_two(len(x)))
    by_expert = sort_by_expert(device, topk_ids, problem.num_experts)
    total = None
    for tokens, scratch in _arena_slices(problem, x, lambda num_tokens: (2, num_tokens * problem.top_k)):
        part = slice_assignments(device, topk_ids, by_expert, tokens.start * problem.top_k, scratch.routing)
        gemm = partial(exl3_wgmma, tile=tile, by_expert=part.by_expert)
        _project(problem, x, weights, scratch, gemm=gemm, experts=part.experts, tokens=part.tokens)
        total = hadamard_accumulate(
            device,
            scratch.down_sums,
            weights.down.output_scales,
            out,
            part=part,
            topk_weights=topk_weights,
            earlier=total,
            is_last=tokens.stop == len(x),
            bias=down_bias,
        )
    return out


def choose_tile(problem: EXL3ExpertsProblem, num_tokens: int) -> WgmmaTile:
    """Doubles the tile where the mean expert would fill more than half of one."""
    is_crowded = num_tokens * problem.top_k > PREFILL_TILE_M // 2 * problem.num_experts
    return WgmmaTile(tile_m=2 * PREFILL_TILE_M if is_crowded else PREFILL_TILE_M, n_tiles=2, ctas_per_sm=1)


def _choose_mma_tile(problem: EXL3ExpertsProblem, num_tokens: int) -> WgmmaTile:
    """With no registers from the producers, the sums of 96 assignments are the most that fit."""
    tile = choose_tile(problem, num_tokens)
    return tile._replace(tile_m=min(tile.tile_m, MMA_TILE_M), wgmma=False)


exl3_experts_warpgroup = partial(_prefill_by_expert, choose_tile)
exl3_experts_mma = partial(_prefill_by_expert, _choose_mma_tile)


def _padded_sizes(problem: EXL3ExpertsProblem) -> tuple[int, int]:
    """The hidden size, and the intermediate size of one slice."""
    return padded(problem.hidden_size), padded(problem.intermediate_size // problem.slices)


def _scratch_types(
    problem: EXL3ExpertsProblem,
    num_tokens: int,
    routing_shape: tuple[int, int],
    *,
    up_splits: int = 1,
    down_splits: int = 1,
) -> list[TensorType]:
    assignments = num_tokens * problem.top_k
    slices = problem.slices
    hidden, intermediate = _padded_sizes(problem)
    return [
        (routing_shape, torch.int32),
        ((2, slices, up_splits, assignments, intermediate), torch.float32),
        ((1, slices, assignments, intermediate), torch.float16),
        ((1, slices, down_splits, assignments, hidden), torch.float32),
    ]


def _arena_slices(
    problem: EXL3ExpertsProblem, x: Tensor, routing_shape: Callable[[int], tuple[int, int]]
) -> Iterator[tuple[slice, _Scratch]]:
    """Yields ranges of the tokens, each with scratch memory in the arena for as many assignments."""

    def types(num_tokens: int) -> list[TensorType]:
        return _scratch_types(problem, num_tokens, routing_shape(num_tokens))

    problem.arena.reserve(bytes_for(types(problem.arena_rows)), x.device)
    for first in range(0, len(x), problem.arena_rows):
        count = min(problem.arena_rows, len(x) - first)
        yield slice(first, first + count), _Scratch(*problem.arena.views(types(count)))


def _project(
    problem: EXL3ExpertsProblem,
    x: Tensor,
    weights: _Weights,
    scratch: _Scratch,
    *,
    gemm: Callable[..., None],
    experts: Tensor,
    tokens: Tensor | None = None,
    in_one_launch: bool = False,
) -> None:
    """Runs gate, up and down, and leaves each assignment's sums in `scratch.down_sums`, untransformed.

    `experts` and `tokens` are those of `hadamard_inputs`.
    """
    device = problem.device
    gate, up, down, _ = weights

    def multiply(
        inputs: Tensor, matrices: Sequence[_Matrix], formats: Sequence[MixedEXL3], sums: Tensor
    ) -> None:
        trellises = [Trellises(matrix.words, matrix.table) for matrix in matrices]
        all_half_bits = sorted({each for format in formats for each in format.half_bits})
        launches = [all_half_bits] if in_one_launch else [[each] for each in all_half_bits]
        for half_bits in launches:
            gemm(device, inputs, trellises, sums, codebook=formats[0].codebook, half_bits=half_bits)

    _, slices, _, assignments, hidden = scratch.down_sums.shape
    inputs = scratch.down_sums.view(torch.float16).view(-1, slices, assignments, hidden)[:2]
    hadamard_inputs(device, x, [gate.input_scales, up.input_scales], inputs, experts=experts, tokens=tokens)
    multiply(inputs, [gate, up], problem.formats[:2], scratch.up_sums)
    scales = [gate.output_scales, up.output_scales, down.input_scales]
    hadamard_activation(
        device,
        scratch.up_sums,
        experts,
        scales,
        scratch.intermediate,
        problem.activation,
        weights.gate_up_bias,
    )
    multiply(scratch.intermediate, [down], problem.formats[2:], scratch.down_sums)
