# SPDX-License-Identifier: Apache-2.0
"""cuBLAS, which can keep its float32 sums where rounding would move a choice: logits and routing."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from hostler_kernels.linear import LinearProblem


def multiply(problem: LinearProblem, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if problem.result_dtype == problem.dtype:
        return linear(rows, weight, bias)
    return torch.mm(rows, weight.T, out_dtype=problem.result_dtype)
