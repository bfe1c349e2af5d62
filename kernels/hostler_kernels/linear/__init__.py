# SPDX-License-Identifier: Apache-2.0
"""The product of rows with a matrix that holds one output feature in each row."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hostler_kernels.draw import Draw
from hostler_kernels.formats import Format, Packed, Plain
from hostler_kernels.routes import Operator, Problem, Route, needs_gpu, needs_tensor_cores


@dataclass(frozen=True)
class LinearProblem(Problem):
    outputs: int
    inputs: int
    biased: bool
    result_dtype: torch.dtype
    format: Format


def reference(problem: LinearProblem, rows: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    return linear(rows, problem.format.decode(weight).to(problem.dtype), bias).to(problem.result_dtype)


def _example(problem: LinearProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    weight = problem.format.random(draw, (problem.outputs, problem.inputs), problem.inputs**-0.5)
    return draw.normal(rows, problem.inputs), weight, draw.normal(problem.outputs) if problem.biased else None


def _cublas_can(problem: LinearProblem) -> str | None:
    if problem.biased and problem.result_dtype != problem.dtype:
        return "cannot add a bias to a wider result"
    return needs_gpu(problem)


def _decoders_can(problem: LinearProblem) -> str | None:
    return "needs quantized weights" if isinstance(problem.format, Plain) else None


LINEAR = Operator[LinearProblem](
    "linear",
    reference,
    (
        Route(
            "linear.cublas",
            f"{__name__}.cublas:multiply",
            lambda problem: (
                _cublas_can(problem) if isinstance(problem.format, Plain) else "needs plain weights"
            ),
        ),
        Route(
            "linear.split-k",
            f"{__name__}.split_k:multiply",
            lambda problem: _decoders_can(problem) or needs_tensor_cores(problem),
            max_rows=128,
        ),
        Route(
            "linear.expanded",
            f"{__name__}.expanded:multiply",
            lambda problem: _decoders_can(problem) or _cublas_can(problem),
        ),
    ),
    _example,
)
