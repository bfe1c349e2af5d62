# SPDX-License-Identifier: Apache-2.0
"""Sends a CPU's small steps through the stages, whose references stand in for their routes."""

import functools
from collections import Counter

from hostler_kernels.ops.stages.op import ROTARY_LINEAR
from hostler_kernels.runtime.kernel import Kernel
from hostler_kernels.runtime.screen import _tensors, example

ROWS = 8


@functools.cache
def _screened_layouts(operator, problem):
    return _layouts(example(operator, problem, 2))


def _layouts(arguments):
    """The type and rank of each tensor, and whether its rows are whole and lie side by side."""
    return [(each.dtype, each.ndim, each.is_contiguous()) for each in _tensors(arguments)]


def _check_layouts(kernel, arguments):
    """A CUDA kernel takes bare pointers, so it reads what a layer passes as what the screen passed."""
    screened = _screened_layouts(kernel.operator, kernel.problem)
    for index, (own, wanted) in enumerate(zip(_layouts(arguments), screened, strict=True)):
        is_cache = own[1] == 5  # Its stride is an argument.
        assert own[:2] == wanted[:2], (kernel.operator.name, index)
        assert own[2] or is_cache or not wanted[2], (kernel.operator.name, index)


def _has_route(kernel, rows):
    """As on a GPU, RoPE joins a projection only with its norm, and may stop at fewer rows than that norm."""
    if kernel.operator is ROTARY_LINEAR:
        return kernel.problem.norm is not None and rows <= 2
    return rows <= ROWS


def use_stages(patch):
    """Returns the number of calls of each stage, which grows as steps run."""
    calls = Counter()
    call = Kernel.__call__

    def checked(kernel, *arguments, **hints):
        if kernel.operator.is_stage:
            calls[kernel.operator.name] += 1
            _check_layouts(kernel, (*arguments, *hints.values()))
        return call(kernel, *arguments, **hints)

    patch.setattr(Kernel, "has_route", _has_route)
    patch.setattr(Kernel, "__call__", checked)
    return calls
