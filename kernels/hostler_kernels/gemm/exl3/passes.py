# SPDX-License-Identifier: Apache-2.0
"""The passes of every EXL3 route: a Hadamard transform of the inputs, a GEMM, and a transform of its sums.

A linear layer is the case of one expert that every token chooses. A launch may serve two matrices of each
expert, the gate and the up projection. Each source's header gives its shapes.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.activation import Activation
from hostler_kernels.formats.exl3 import CODEBOOK_TYPES
from hostler_kernels.formats.weight_layout import Codebook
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


class Trellises(NamedTuple):
    """One matrix of every expert."""

    words: Tensor
    table: Tensor | None = None  # that of MixedEXL3; a linear layer has none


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
    tokens: Tensor | None = None,
) -> None:
    """Scales and transforms each assignment's token, once for each matrix whose input scales are given.

    `experts` names each assignment's expert. `tokens` names its token, unless they come in token order.
    """
    matrices, slices, assignments, size = out.shape
    program = Program.of(
        "gemm/exl3/hadamard_inputs.cu",
        _THREADS,
        Input=x.dtype,
        SIZE=x.shape[1],
        TOP_K=assignments // x.shape[0] if tokens is None else 1,
        MATRICES=matrices,
        SLICES=slices,
    )
    grid = (_num_ctas(assignments, size),)
    launch_program(program, grid, device, x, experts, tokens, scales[0], scales[-1], out, assignments)


def exl3_gemm(
    device: Device,
    inputs: Tensor,
    trellises: Sequence[Trellises],
    sums: Tensor,
    *,
    codebook: Codebook,
    half_bits: Collection[int],
    tiles: RowTiles,
) -> None:
    """Multiplies by the inner matrices. It leaves out the experts whose bits are not among `half_bits`."""
    matrices, slices, splits, num_rows, n = sums.shape
    program = Program.of(
        "gemm/exl3/exl3_gemm.cu",
        _THREADS,
        Codebook=CODEBOOK_TYPES[codebook],
        HALF_BITS_MASK=sum(1 << each for each in half_bits),
        MAX_HALF_BITS=max(half_bits),
        K=inputs.shape[-1],
        N=n,
        SLICES=slices,
        SPLITS=splits,
        **tiles.constants,
    )
    grid = (n // 128, tiles.num_tiles, matrices * slices * splits)
    launch_program(program, grid, device, inputs, *trellises[0], *trellises[-1], tiles.table, sums, num_rows)


def exl3_wgmma(
    device: Device,
    inputs: Tensor,
    trellises: Sequence[Trellises],
    sums: Tensor,
    *,
    codebook: Codebook,
    half_bits: Collection[int],
    tile: WgmmaTile,
    by_expert: ExpertLists,
) -> None:
    """Does what `exl3_gemm` does, in a pipeline and for one value of `half_bits`."""
    (served,) = half_bits
    matrices, slices, _, assignments, n = sums.shape
    num_experts = len(by_expert.counts)
    panels = 2 if tile.wgmma else 1  # of 64 inputs, in a stage
    program, grid = plan_wgmma(
        "gemm/exl3/exl3_wgmma.cu",
        device,
        tile,
        num_experts=num_experts,
        n=n,
        k=inputs.shape[-1],
        input_bytes=128 * panels,
        weight_bytes=4 * served * panels,
        Codebook=CODEBOOK_TYPES[codebook],
        HALF_BITS=served,
        PANELS=panels,
        N=n,
        MATRICES=matrices,
        SLICES=slices,
    )
    num_tokens = len(by_expert.lists) // num_experts
    launch_program(
        program,
        grid,
        device,
        inputs,
        *trellises[0],
        *trellises[-1],
        *by_expert,
        sums,
        num_tokens,
        assignments,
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
    _, slices, splits, assignments, size = sums.shape
    program = Program.of(
        "gemm/exl3/hadamard_activation.cu",
        _THREADS,
        SIZE=scales[0].shape[-1],
        Input=torch.float32 if bias is None else bias.dtype,
        HAS_BIAS=bias is not None,
        **activation_bits(activation),
        SLICES=slices,
        SPLITS=splits,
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
    part: AssignmentSlice,
    topk_weights: Tensor,
    earlier: Tensor | None,
    is_last: bool,
    bias: Tensor | None,
) -> Tensor | None:
    """Does what `hadamard_outputs` does, for one slice of the assignments.

    It adds to the `earlier` slices' float32 total, and returns that. The last slice writes `out` instead.
    """
    _, slices, _, assignments, size = sums.shape
    num_tokens, top_k = topk_weights.shape
    program = Program.of(
        "gemm/exl3/hadamard_accumulate.cu",
        _THREADS,
        Output=out.dtype,
        SIZE=out.shape[1],
        TOP_K=top_k,
        SLICES=slices,
        HAS_BIAS=bias is not None,
    )
    total = sums.new_empty(out.shape) if earlier is None and not is_last else earlier
    launch_program(
        program,
        (_num_ctas(num_tokens, size),),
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
