# SPDX-License-Identifier: Apache-2.0
"""The screen: runs a route beside its operator's reference, on random arguments."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Comparison, Implementation, Operator, P, Problem

# Bounds on the relative L2 error: a few roundings of the type.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
# One wrong element hides in an L2 norm, so each is also held to this many tolerances of the largest.
_OUTLIER_FACTOR = 4


def example(operator: Operator[P, ..., Any], problem: P, rows: int) -> tuple[Any, ...]:
    """Draws the operator's example arguments, which are the same for the same row count."""
    return operator.example(
        problem, rows, RandomInputs(problem.device.torch_device, problem.dtype, seed=rows)
    )


def screen(
    operator: Operator[P, ..., Any],
    function: Implementation,
    problem: P,
    rows: int,
    compare: Comparison | None = None,
) -> str | None:
    """Says how `function` differs from the reference in what it returns or writes, or None if it agrees."""
    arguments = example(operator, problem, rows)
    if compare:
        _wait_for_arguments(problem)
        pairs = compare(function, problem, *arguments)
    else:
        of_route = _outcome(operator, function, problem, arguments)
        pairs = zip(of_route, _outcome(operator, operator.reference, problem, arguments), strict=True)
    for actual, expected in pairs:
        if fault := difference(actual, expected, TOLERANCES[problem.dtype]):
            return f"{fault} at {rows} rows"
    return None


def _outcome(
    operator: Operator[P, ..., Any], function: Implementation, problem: P, arguments: tuple[Any, ...]
) -> list[Tensor]:
    """Calls `function`, and lists the tensors that it returns and those that it writes."""
    copies = [_copy(value) if index in operator.writes else value for index, value in enumerate(arguments)]
    _wait_for_arguments(problem)
    returned = function(problem, *copies)
    return list(_tensors((returned, *(copies[index] for index in operator.writes))))


def _wait_for_arguments(problem: Problem) -> None:
    if problem.device.uses_pdl:
        torch.cuda.synchronize()  # kernels read weights and state without waiting for whatever ran before


def _copy(value: Any) -> Any:
    if value is None:
        return None
    return value.clone() if isinstance(value, Tensor) else value._make(map(_copy, value))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)


def difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return "a result has the wrong shape or type"
    if torch.equal(actual, expected):
        return None
    if not expected.is_floating_point():
        return f"{int((actual != expected).sum())} integers differ"
    expected = expected.float()
    error = actual.float() - expected
    overall = float(error.norm() / expected.norm())
    worst = float(error.abs().max() / expected.abs().max())
    # The comparisons are written so that NaN fails.
    if overall <= tolerance and worst <= _OUTLIER_FACTOR * tolerance:
        return None
    cosine = float(torch.cosine_similarity(actual.float().flatten(), expected.flatten(), dim=0))
    return (
        f"the relative error is {overall:.1e} overall and {worst:.1e} at worst, and the cosine {cosine:.6f},"
    )
