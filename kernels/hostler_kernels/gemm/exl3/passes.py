# SPDX-License-Identifier: Apache-2.0
"""The passes of EXL3's linear layers and prefills: a Hadamard transform, a GEMM, and a transform of its sums.

A linear layer is the case of one expert that every token chooses. A launch may serve two matrices of each
expert, the gate and the up projection. Each source's header gives its shapes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hostler_kernels.activation import Activation
from hostler_kernels.formats.exl3 import CODEBOOK_TYPES, MixedEXL3
from hostler_kernels.formats.weight_layout import Codebook, padded
from hostler_kernels.gemm.activation import activation_bits
from hostler_kernels.gemm.align.expert_lists import AssignmentSlice, ExpertLists
from hostler_kernels.gemm.align.row_tiles import RowTiles
from hostler_kernels.gemm.wgmma.plan import WgmmaTile, plan_wgmma
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import Program
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.rounding import ceil_div

_THREADS = 128
_K_STEP = 64


class Matrix(NamedTuple):
    """The tensors of one matrix of every expert, as MixedEXL3 has them. A linear layer has no table."""

    words: Tensor
    input_scales: Tensor
    output_scales: Tensor
    table: Tensor | None = None


class Coding(NamedTuple):
    """How the matrices of one product are coded."""

    codebook: Codebook
    half_bits: tuple[int, ...]  # each value among them, in rising order

    @classmethod
    def of(cls, formats: Sequence[MixedEXL3]) -> Self:
        half_bits = {each for format in formats for each in format.half_bits}
        return cls(formats[0].codebook, tuple(sorted(half_bits)))


def choose_splits(device: Device, *, num_tiles: int, tile_m: int, n: int, k: int) -> int:
    """Splits K until each SM gets enough thread blocks, but leaves each split four steps.

    A launch that starts early piles its thread blocks on the SMs that are free first. Few tall ones fit on
    an SM, but many short ones do, so those need several waves to even out.
    """
    ctas_per_sm = 24 if tile_m <= 8 else 4
    steps = k // _K_STEP
    most = min(ctas_per_sm * device.num_sms // (num_tiles * n // 128), steps // 4)
    return max(splits for splits in range(1, max(1, most) + 1) if steps % splits == 0)


def hadamard_inputs(
    device: Device,
    x: Tensor,
    scales: Sequence[Tensor],
    out: Tensor,
    *,
    experts: Tensor | None = None,
) -> None:
    """Scales and transforms each assignment's token, once for each matrix whose input scales are given.

    `experts` names each assignment's expert.
    """
    matrices, slices, assignments, size = out.shape
    program = Program.of(
        "gemm/exl3/hadamard_inputs.cu",
        _THREADS,
        Input=x.dtype,
        SIZE=x.shape[1],
        TOP_K=assignments // x.shape[0],
        MATRICES=matrices,
        SLICES=slices,
    )
    grid = (_num_ctas(assignments, size),)
    launch_program(program, grid, device, x, experts, scales[0], scales[-1], out, assignments)


def exl3_gemm(
    device: Device,
    inputs: Tensor,
    weights: Sequence[Matrix],
    sums: Tensor,
    *,
    coding: Coding,
    tiles: RowTiles,
) -> None:
    """Multiplies by the inner matrices, in a launch for each bit width."""
    matrices, slices, splits, num_rows, n = sums.shape
    grid = (n // 128, tiles.num_tiles, matrices * slices * splits)
    trellises = [each for matrix in (weights[0], weights[-1]) for each in (matrix.words, matrix.table)]
    for served in coding.half_bits:
        program = Program.of(
            "gemm/exl3/exl3_gemm.cu",
            _THREADS,
            Codebook=CODEBOOK_TYPES[coding.codebook],
            HALF_BITS=served,
            K=inputs.shape[-1],
            N=n,
            SLICES=slices,
            SPLITS=splits,
            **tiles.constants,
        )
        launch_program(program, grid, device, inputs, *trellises, tiles.table, sums, num_rows)


def exl3_wgmma(
    device: Device,
    inputs: Tensor,
    weights: Sequence[Matrix],
    sums: Tensor,
    *,
    coding: Coding,
    tile: WgmmaTile,
    by_expert: ExpertLists,
    tokens: Tensor | None = None,
) -> None:
    """Does what `exl3_gemm` does, in a pipeline. Sums in float16 are packed, for `hadamard_accumulate`.

    If `tokens` names each assignment's row of `inputs`, it does the work of `hadamard_inputs` too.
    """
    matrices, slices, _, assignments, n = sums.shape
    num_experts = len(by_expert.counts)
    panels = 2 if tile.wgmma else 1  # of 64 inputs, in a stage
    run_tiles = next((run for run in (3, 2) if n % (128 * tile.n_tiles * run) == 0), 1)
    for served in coding.half_bits:
        program, grid = plan_wgmma(
            "gemm/exl3/exl3_wgmma.cu",
            device,
            tile,
            num_experts=num_experts,
            n=n,
            k=padded(inputs.shape[-1]),
            input_bytes=128 * panels,
            weight_bytes=4 * served * panels,
            Codebook=CODEBOOK_TYPES[coding.codebook],
            Input=inputs.dtype,
            Sum=sums.dtype,
            ROTATES=tokens is not None,
            SIZE=inputs.shape[-1],
            HALF_BITS=served,
            PANELS=panels,
            N=n,
            MATRICES=matrices,
            SLICES=slices,
            RUN_TILES=1 if tokens is not None else run_tiles,
        )
        launch_program(
            program,
            grid,
            device,
            inputs,
            tokens,
            *(each for one in (weights[0], weights[-1]) for each in (one.words, one.input_scales, one.table)),
            *by_expert,
            sums,
            len(by_expert.lists) // num_experts,
            assignments,
            int(served != coding.half_bits[0]),
        )


def hadamard_activation(
    device: Device,
    sums: Tensor,
    experts: Tensor,
    scales: Sequence[Tensor],
    out: Tensor,
    activation: Activation,
    bias: Tensor | None,
) -> None:
    """Finishes the gate and up projections, activates them, and prepares the inputs of the down projection.

    `scales` are the output scales of the first two, and the input scales of the third.
    """
    _, slices, _, assignments, size = sums.shape
    program = Program.of(
        "gemm/exl3/hadamard_activation.cu",
        _THREADS,
        SIZE=scales[0].shape[-1],
        Input=torch.float32 if bias is None else bias.dtype,
        HAS_BIAS=bias is not None,
        **activation_bits(activation),
        SLICES=slices,
    )
    grid = (_num_ctas(assignments, size), slices)
    launch_program(program, grid, device, sums, experts, *scales, out, assignments, bias)


def hadamard_outputs(
    device: Device,
    sums: Tensor,
    scales: Tensor,
    out: Tensor,
    *,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """Transforms and scales each assignment's sums, and writes each token's weighted total to `out`."""
    _, slices, splits, assignments, size = sums.shape
    num_tokens = out.shape[0]
    program = Program.of(
        "gemm/exl3/hadamard_outputs.cu",
        _THREADS,
        Input=torch.float32 if bias is None else bias.dtype,
        Output=out.dtype,
        SIZE=out.shape[1],
        IS_ROUTED=topk_ids is not None,
        BIAS_BY_EXPERT=bias is not None and bias.ndim == 2,
        TOP_K=assignments // num_tokens,
        SLICES=slices,
        SPLITS=splits,
    )
    grid = (_num_ctas(num_tokens, size),)
    launch_program(program, grid, device, sums, topk_ids, topk_weights, scales, bias, out, num_tokens)


def hadamard_accumulate(
    device: Device,
    sums: Tensor,
    scales: Tensor,
    out: Tensor,
    *,
    k: int,
    part: AssignmentSlice,
    topk_weights: Tensor,
    earlier: Tensor | None,
    is_last: bool,
    bias: Tensor | None,
) -> Tensor | None:
    """Does what `hadamard_outputs` does, for a slice of the assignments, from packed sums of `k` products.

    It adds to the `earlier` slices' float32 total, and returns that. The last slice writes `out` instead.
    """
    _, slices, _, assignments, size = sums.shape
    num_tokens, top_k = topk_weights.shape
    program = Program.of(
        "gemm/exl3/hadamard_accumulate.cu",
        _THREADS,
        Output=out.dtype,
        SIZE=out.shape[1],
        K=k,
        TOP_K=top_k,
        SLICES=slices,
        HAS_BIAS=bias is not None,
    )
    total = out.new_empty(out.shape, dtype=torch.float32) if earlier is None and not is_last else earlier
    launch_program(
        program,
        (_num_ctas(num_tokens, 128 * ceil_div(size, 8 * 128)),),  # a warp takes eight segments
        device,
        sums,
        part.experts,
        part.indices,
        topk_weights,
        scales,
        earlier,
        total,
        out if is_last else None,
        num_tokens,
        assignments,
        bias,
    )
    return total


def exl3_dequantize(device: Device, trellis: Tensor, codebook: Codebook) -> Tensor:
    """Decodes the inner matrix, as [outputs, inputs] in float16."""
    k_tiles, n_tiles, units = trellis.shape
    out = trellis.new_empty(16 * n_tiles, 16 * k_tiles, dtype=torch.float16)
    program = Program.of(
        "gemm/exl3/exl3_dequantize.cu",
        threads=256,
        Codebook=CODEBOOK_TYPES[codebook],
        HALF_BITS=units // 8,
        K=16 * k_tiles,
        N=16 * n_tiles,
    )
    launch_program(program, (n_tiles, k_tiles // 8), device, trellis, out)
    return out


def _num_ctas(num_rows: int, size: int) -> int:
    """The thread blocks of a Hadamard pass, in which a thread takes four values."""
    return ceil_div(num_rows * size, 4 * _THREADS)
