# SPDX-License-Identifier: Apache-2.0
"""The head through cuBLAS, straight into the sampler's buffer."""

import torch
from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.ops.stages.reference import StageProblem


def linear_into_cublas(
    problem: StageProblem, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor
) -> None:
    if out.dtype == x.dtype:
        torch.mm(x, weight[0].T, out=out)
    else:
        torch.mm(x, weight[0].T, out_dtype=out.dtype, out=out)
