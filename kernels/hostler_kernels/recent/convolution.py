# SPDX-License-Identifier: Apache-2.0
"""One block takes some channels of one token. Bound by memory."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.jit import await_inputs, ceil_div, kernel, launch
from hostler_kernels.recent import ConvolutionProblem
from hostler_kernels.recent.places import Places
from hostler_kernels.recent.rings import recall

_BLOCK = 1024


@kernel()
def _convolve(
    values: tl.tensor,
    ring: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, live = tl.zeros([BLOCK], tl.float32), columns < WIDTH
    await_inputs(OVERLAP)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        start, real = recall(
            values, ring, rows, positions, before, token_stride, row_stride, token, back, LENGTH, WIDTH
        )
        total += tl.load(start + columns, live & real, 0).to(tl.float32) * tl.load(
            weight + columns * TAPS + tap, live, 0
        )
    tl.store(out + token * WIDTH + columns, total * tl.sigmoid(total), live)


def convolve(
    problem: ConvolutionProblem, values: Tensor, ring: Tensor, places: Places, weight: Tensor
) -> Tensor:
    out = values.new_empty(values.shape)
    launch(
        _convolve,
        (len(values), ceil_div(problem.width, _BLOCK)),
        problem.device,
        *(values, ring, *places[:3], weight, out, values.stride(0), ring.stride(0)),
        LENGTH=problem.length,
        WIDTH=problem.width,
        TAPS=problem.taps,
        DILATION=problem.dilation,
        BLOCK=_BLOCK,
    )
    return out
