# SPDX-License-Identifier: Apache-2.0
"""The product of rows with a matrix that holds one output feature in each row."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hostler_kernels.draw import Draw
from hostler_kernels.routes import Operator, Problem, Route, needs_gpu


@dataclass(frozen=True)
class LinearProblem(Problem):
    outputs: int
    inputs: int
    biased: bool
    result_dtype: torch.dtype


def reference(problem: LinearProblem, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(rows, weight, bias).to(problem.result_dtype)


def _example(problem: LinearProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    weight = draw.normal(problem.outputs, problem.inputs, scale=problem.inputs**-0.5)
    return draw.normal(rows, problem.inputs), weight, draw.normal(problem.outputs) if problem.biased else None


def _cublas_contract(problem: LinearProblem) -> str | None:
    if problem.biased and problem.result_dtype != problem.dtype:
        return "cannot add a bias to a wider result"
    return needs_gpu(problem)


LINEAR = Operator(
    "linear", reference, (Route("linear.cublas", f"{__name__}.cublas:multiply", _cublas_contract),), _example
)
