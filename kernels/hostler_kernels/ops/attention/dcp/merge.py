# SPDX-License-Identifier: Apache-2.0
"""Merges the ranks' attention by LSE, where the all-to-all has left it. A program takes a whole head."""

from torch import Tensor

from hostler_kernels.ops.attention.dcp.reference import MergeProblem
from hostler_kernels.ops.attention.merge import Strides, merge_by_lse
from hostler_kernels.runtime.rounding import next_power_of_two


def merge_ranks(problem: MergeProblem, partials: Tensor, lse: Tensor) -> Tensor:
    """Both arguments are views of the ranks' messages, in which an LSE follows each head's result."""
    out = partials.new_empty(len(partials), problem.heads, problem.head_dim)
    head_stride = problem.head_dim + 4 // problem.dtype.itemsize
    strides = Strides(
        part=partials.stride(1),
        head=head_stride,
        lse_part=lse.stride(1),
        lse_head=head_stride * problem.dtype.itemsize // 4,
    )
    merge_by_lse(
        problem.device,
        partials.transpose(1, 2),
        lse.transpose(1, 2),
        out,
        block_dim=next_power_of_two(problem.head_dim),
        strides=strides,
    )
    return out
