# SPDX-License-Identifier: Apache-2.0
"""cuBLAS, which can keep its float32 sums where rounding would move a choice: logits and routing."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from hostler_kernels.formats import Packed
from hostler_kernels.linear import LinearProblem


def multiply(problem: LinearProblem, rows: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if problem.result_dtype == problem.dtype:
        return linear(rows, weight[0], bias)
    return torch.mm(rows, weight[0].T, out_dtype=problem.result_dtype)
