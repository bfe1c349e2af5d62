# SPDX-License-Identifier: Apache-2.0
"""Up to eight tokens times plain, FP8, FP4 or integer weights. The kernel is `gemv_linear.cu`."""

from torch import Tensor

from hostler_kernels.formats.base import Packed
from hostler_kernels.formats.scaled_triton import weight_arguments
from hostler_kernels.gemm.gemv.plan import plan_gemv
from hostler_kernels.ops.linear.act_order import in_held_order
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.runtime.cuda.launcher import launch_program
from hostler_kernels.runtime.cuda.program import aligned_contiguous
from hostler_kernels.runtime.rounding import next_power_of_two


def linear_gemv(problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), problem.out_features, dtype=problem.out_dtype)
    launch_linear(problem, x, weight, bias, out)
    return out


def launch_linear(
    problem: LinearProblem, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor
) -> None:
    problem, x, weight = in_held_order(problem, x, weight)
    num_tokens = len(x)
    program, num_ctas = plan_gemv(
        "gemm/gemv/gemv_linear.cu",
        problem,
        problem.format,
        n=problem.out_features,
        k=problem.in_features,
        tokens=next_power_of_two(num_tokens),
        Output=problem.out_dtype,
        OUTPUTS=problem.out_features,
        GROUPS=problem.groups,
    )
    launch_program(
        program,
        (num_ctas,),
        problem.device,
        aligned_contiguous(x),
        *weight_arguments(weight),
        bias,
        out,
        num_tokens,
    )
