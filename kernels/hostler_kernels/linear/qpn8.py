# SPDX-License-Identifier: Apache-2.0
"""Rows times FP8 weights in Volta's layout: up to 8 on its tensor cores, and more through cuBLAS."""

from torch import Tensor

from hostler_kernels import blocks
from hostler_kernels.formats import Packed
from hostler_kernels.linear import LinearProblem, cublas
from hostler_kernels.volta import product


def multiply(problem: LinearProblem, rows: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    cut, out = blocks.in_order(len(rows), product.BLOCK_ROWS), rows.new_empty(len(rows), problem.outputs)
    return product.multiply(problem.device, problem.format, rows, weight, bias, cut, out)


def multiply_expanded(problem: LinearProblem, rows: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    expanded = product.expand(
        problem.device, problem.format, weight, rows.new_empty(problem.outputs, problem.inputs)
    )
    return cublas.multiply(problem, rows, (expanded,), bias)
