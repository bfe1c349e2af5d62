# SPDX-License-Identifier: Apache-2.0
"""Operators, their routes, and the contracts that admit a route."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.random_inputs import RandomInputs


@dataclass(frozen=True)
class Problem:
    """What is fixed about an operator's use at load. It is the first argument of every implementation."""

    device: Device
    dtype: torch.dtype  # of the activations


P = TypeVar("P", bound=Problem)
Arguments = ParamSpec("Arguments")  # those that follow the problem and the first tensor
Result = TypeVar("Result")

# A route's function. It has the signature of its operator's reference, which a test checks.
Implementation = Callable[..., Any]
# Takes a route's function, the problem and the arguments. Yields each result with what it should be.
Comparison = Callable[..., Iterable[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class Route(Generic[P]):
    """A fast implementation of an operator, and the contract that admits it.

    What it compiles may depend on the row count only through the next power of two, so that one trial for
    each power of two covers every specialization.
    """

    name: str
    # Imports the implementation. It is called only once the route is admitted, so a CPU needs no Triton.
    load: Callable[[], Implementation]
    # Returns the reason for a refusal, or None.
    contract: Callable[[P], str | None]
    max_rows: int | Callable[[P], int | None] | None = None
    # A row's result has the same bits, whatever rows run beside it.
    batch_invariant: bool = False
    # It may cost quality, so it serves only where it is enabled by name.
    lossy: bool = False
    # Returns the problem with the weights in this route's layout. Once it is admitted, all routes get that.
    prepack: Callable[[P], P] | None = None
    # Says in words how it will run, for the report.
    plan: Callable[[P], str] | None = None
    min_rows: int = 1
    # It rounds its inputs to FP8, so its results differ from the other routes' by more than 16-bit rounding.
    rounds_to_fp8: bool = False
    # Runs the route for the screen, where the operator's reference alone does not define its result.
    compare: Comparison | None = None
    # The routes whose code it shares. Disabling one of them disables this one too.
    builds_on: tuple[str, ...] = ()

    def row_limit(self, problem: P) -> int | None:
        return self.max_rows(problem) if callable(self.max_rows) else self.max_rows


@dataclass(frozen=True)
class Operator(Generic[P, Arguments, Result]):
    """A tensor function: its plain torch reference, and its routes.

    The argument after the problem is a tensor, whose length is the call's row count.
    """

    name: str
    reference: Callable[Concatenate[P, Tensor, Arguments], Result]
    # The preferred route comes first.
    routes: tuple[Route[P], ...]
    # Draws random arguments with a given row count, for the screen.
    example: Callable[[P, int, RandomInputs], tuple[Any, ...]]
    # The indices of the arguments that are changed in place, not counting the problem.
    writes: tuple[int, ...] = ()
    # The reference never waits for the device, so a CUDA graph can hold it.
    reference_captures: bool = True
    # It composes other operators. Where it has no route, their kernels serve, and never its reference.
    is_stage: bool = False


def needs_gpu(problem: Problem) -> str | None:
    if not problem.device.capability:
        return "needs a GPU"
    if problem.dtype == torch.bfloat16 and problem.device.capability < 80:
        return "bfloat16 needs sm_80"
    return None


def needs_tensor_cores(problem: Problem) -> str | None:
    """The contract of a Triton kernel that calls `tl.dot`."""
    return needs_gpu(problem) or ("Triton's products need sm_80" if problem.device.capability < 80 else None)


def _needs_16_bits(problem: Problem) -> str | None:
    return "needs 16-bit activations" if problem.dtype.itemsize > 2 else needs_gpu(problem)


def needs_wgmma(problem: Problem) -> str | None:
    """The contract of a kernel that uses the warpgroup instructions, which sm_90 alone has."""
    return _needs_16_bits(problem) or ("needs sm_90" if problem.device.capability != 90 else None)


def needs_mma(problem: Problem) -> str | None:
    """The contract of a pipelined kernel on mma, for the cards on which Triton's larger tiles do not fit."""
    if problem.device.has_large_shared_memory:
        return "is for cards with less shared memory"
    return _needs_16_bits(problem) or ("needs sm_80" if problem.device.capability < 80 else None)


def needs_exl3_kernels(problem: Problem) -> str | None:
    """The EXL3 kernels round activations to float16, as its recipe does. A float32 engine asks for more."""
    return _needs_16_bits(problem) or ("needs sm_80" if problem.device.capability < 80 else None)
