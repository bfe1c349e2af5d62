# SPDX-License-Identifier: Apache-2.0
"""A linear layer with EXL3 weights, which are decoded in registers or, for many tokens, once for cuBLAS."""

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.exl3 import EXL3
from hostler_kernels.formats.weight_layout import padded
from hostler_kernels.gemm.align.row_tiles import tiles_in_order
from hostler_kernels.gemm.exl3.passes import (
    Coding,
    Matrix,
    choose_splits,
    exl3_dequantize,
    exl3_gemm,
    hadamard_inputs,
    hadamard_outputs,
)
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two


def linear_exl3(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    assert isinstance(problem.format, EXL3)
    num_tokens = x.shape[0]
    n = padded(problem.out_features)
    inputs = _transform_inputs(problem, x, weight)
    bucket = next_power_of_two(num_tokens)
    tile_m = min(64, max(8, bucket))
    splits = choose_splits(
        problem.device, num_tiles=ceil_div(bucket, tile_m), tile_m=tile_m, n=n, k=inputs.shape[-1]
    )
    sums = x.new_empty(1, 1, splits, num_tokens, n, dtype=torch.float32)
    exl3_gemm(
        problem.device,
        inputs,
        [Matrix(*weight)],
        sums,
        coding=Coding(problem.format.codebook, (problem.format.half_bits,)),
        tiles=tiles_in_order(num_tokens, tile_m),
    )
    return _transform_outputs(problem, sums, weight, bias)


def linear_exl3_dequantize(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    assert isinstance(problem.format, EXL3)
    inputs = _transform_inputs(problem, x, weight)[0, 0]
    inner = exl3_dequantize(problem.device, weight[0], problem.format.codebook)
    # A CPU's product cannot keep wider sums than its inputs.
    sums = (
        torch.mm(inputs, inner.T, out_dtype=torch.float32) if x.is_cuda else inputs.float() @ inner.T.float()
    )
    return _transform_outputs(problem, sums[None, None, None], weight, bias)


def _transform_inputs(problem: LinearProblem, x: Tensor, weight: Packed) -> Tensor:
    _, input_scales, _ = weight
    inputs = x.new_empty(1, 1, x.shape[0], padded(problem.in_features), dtype=torch.float16)
    hadamard_inputs(problem.device, x, [input_scales], inputs)
    return inputs


def _transform_outputs(problem: LinearProblem, sums: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    _, _, output_scales = weight
    out = sums.new_empty(sums.shape[3], problem.out_features, dtype=problem.out_dtype)
    hadamard_outputs(problem.device, sums, output_scales, out, bias=bias)
    return out
