# SPDX-License-Identifier: Apache-2.0
"""Two ways to run the same passes.

A few rows take one grid over every rate, in small blocks, with the depth cut to fill the device. Many rows
take a launch for each rate, in tall blocks, so that a weight is decoded once for 64 rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels import blocks, trellis
from hostler_kernels.arena import bytes_for
from hostler_kernels.formats import Packed
from hostler_kernels.formats.layout import TensorType
from hostler_kernels.formats.trellis import padded
from hostler_kernels.jit import next_power_of_two
from hostler_kernels.mixed_experts import GRID_ROWS, SERIAL_ROWS, MixedExpertsProblem


class Scratch(NamedTuple):
    listing: Tensor
    up_sums: Tensor
    inner: Tensor
    down_sums: Tensor  # its memory holds the rotated inputs first


def run_one_grid(
    problem: MixedExpertsProblem, rows: Tensor, chosen: Tensor, shares: Tensor, *weights: Packed
) -> Tensor:
    count, device = rows.shape[0], problem.device
    hidden, width = padded(problem.hidden), padded(problem.width // problem.slices)
    matrices = min(next_power_of_two(count) * problem.top_k, problem.experts) * problem.slices
    spans = (
        trellis.choose_spans(device, 2 * matrices, GRID_ROWS, width, hidden),
        trellis.choose_spans(device, matrices, GRID_ROWS, hidden, width),
    )
    types = _scratch_types(problem, count, GRID_ROWS, spans)
    scratch = Scratch(*(rows.new_empty(shape, dtype=dtype) for shape, dtype in types))
    if count == 1:  # a token's experts all differ
        cut = blocks.one_for_each_pair(chosen, GRID_ROWS)
    else:
        cut = blocks.by_expert(device, chosen, problem.experts, scratch.listing)
    out = torch.empty_like(rows)
    _run(problem, (rows, chosen, shares, out), weights, cut, scratch, serial=False)
    return out


def run_serial_plans(
    problem: MixedExpertsProblem, rows: Tensor, chosen: Tensor, shares: Tensor, *weights: Packed
) -> Tensor:
    problem.arena.reserve(bytes_for(_scratch_types(problem, problem.arena_rows, SERIAL_ROWS)), rows.device)
    out = torch.empty_like(rows)
    for batch in zip(*(each.split(problem.arena_rows) for each in (rows, chosen, shares, out)), strict=True):
        scratch = Scratch(*problem.arena.carve(_scratch_types(problem, len(batch[0]), SERIAL_ROWS)))
        cut = blocks.by_expert(problem.device, batch[1], problem.experts, scratch.listing)
        _run(problem, batch, weights, cut, scratch, serial=True)
    return out


def _scratch_types(
    problem: MixedExpertsProblem, rows: int, block_rows: int, spans: tuple[int, int] = (1, 1)
) -> list[TensorType]:
    pairs, slices = rows * problem.top_k, problem.slices
    hidden, width = padded(problem.hidden), padded(problem.width // slices)
    return [
        (blocks.listing_shape(pairs, problem.experts, block_rows), torch.int32),
        ((2, slices, spans[0], pairs, width), torch.float32),
        ((1, slices, pairs, width), torch.float16),
        ((1, slices, spans[1], pairs, hidden), torch.float32),
    ]


def _run(
    problem: MixedExpertsProblem,
    batch: tuple[Tensor, ...],
    weights: tuple[Packed, ...],
    cut: blocks.Blocks,
    scratch: Scratch,
    *,
    serial: bool,
) -> None:
    (rows, chosen, shares, out), (gate, up, down), device = batch, weights, problem.device

    def multiply(inputs: Tensor, parts: slice, sums: Tensor) -> None:
        formats, matrices = problem.formats[parts], [(each[0], each[3]) for each in weights[parts]]
        rates = sorted({rate for format in formats for rate in format.rates})
        for plan in [[rate] for rate in rates] if serial else [rates]:
            trellis.multiply(device, inputs, matrices, formats[0].codebook, plan, cut, sums)

    _, slices, _, pairs, hidden = scratch.down_sums.shape
    inputs = scratch.down_sums.view(torch.float16).view(-1, slices, pairs, hidden)[:2]
    trellis.rotate_inputs(device, rows, chosen, [gate[1], up[1]], inputs)
    multiply(inputs, slice(2), scratch.up_sums)
    trellis.rotate_inner(
        device, scratch.up_sums, chosen, [gate[2], up[2], down[1]], scratch.inner, problem.limit
    )
    multiply(scratch.inner, slice(2, 3), scratch.down_sums)
    trellis.rotate_outputs(device, scratch.down_sums, down[2], out, chosen=chosen, shares=shares)
