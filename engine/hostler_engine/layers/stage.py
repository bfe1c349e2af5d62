# SPDX-License-Identifier: Apache-2.0
"""Stages: a sublayer's first product, with the norm before it and the operator after it.

Each small kernel of a decode step costs more than its bytes, so for a few rows one kernel does all three.
Where no such route serves, the plain operators' kernels run in turn, with the same roundings.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.linear import Linear
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.ops.stages.op import NORM_LINEAR
from hostler_kernels.ops.stages.reference import InputNorm, NormTensors, StageProblem
from hostler_kernels.runtime.kernel import Kernel
from hostler_kernels.runtime.routes import Operator


class PendingNorm(NamedTuple):
    """A sublayer's input whose residual sum and norm are left to its stage, which must run exactly once."""

    update: Tensor  # [tokens, hidden_size]
    tensors: NormTensors


StageInput = Tensor | PendingNorm


class Stage:
    """A linear layer that can take over the norm of its input."""

    def __init__(self, ctx: BuildContext, linear: Linear) -> None:
        self._ctx = ctx
        self._linear = linear
        self._with_norm: Kernel[Any, ..., Any] | None = None

    def take_over(self, norm: InputNorm) -> None:
        """Tells it which norm makes its input."""
        if linear := self._linear.problem:
            problem = StageProblem(linear.device, linear.dtype, linear, norm)
            self._with_norm = self._ctx.library.bind(NORM_LINEAR, problem, self._ctx.max_tokens)

    def takes_pending_norm(self, rows: int) -> bool:
        """The screen decides that, so ask only in a step."""
        return self._with_norm is not None and self._with_norm.has_route(rows)

    def project(self, x: StageInput) -> tuple[Tensor, Tensor]:
        """Returns the product, [tokens, outputs], and the normed input, [tokens, hidden_size]."""
        if isinstance(x, Tensor):
            return self._linear(x), x
        assert self._with_norm
        projected, normed = self._with_norm(x.update, x.tensors, *self._linear.operands)
        return projected, normed


class EpilogueStage(Stage):
    """epilogue(linear(x), *arguments). `operator` is the stage that stands for the two."""

    def __init__(
        self,
        ctx: BuildContext,
        linear: Linear,
        epilogue: Callable[..., Tensor],
        operator: Operator[Any, ..., Tensor],
        make_problem: Callable[[LinearProblem], StageProblem],
    ) -> None:
        super().__init__(ctx, linear)
        self._epilogue = epilogue
        self._fused: Kernel[Any, ..., Tensor] | None = None
        self._fused_with_norm: Kernel[Any, ..., Tensor] | None = None
        if linear.problem:
            self._fused = ctx.library.bind(operator, make_problem(linear.problem), ctx.max_tokens)

    def take_over(self, norm: InputNorm) -> None:
        if fused := self._fused:
            problem = replace(fused.problem, norm=norm)
            self._fused_with_norm = self._ctx.library.bind(fused.operator, problem, self._ctx.max_tokens)
            if not fused.has_route(1):  # The norm can go into the product without the epilogue.
                super().take_over(norm)

    def takes_pending_norm(self, rows: int) -> bool:
        whole = self._fused_with_norm
        return (whole is not None and whole.has_route(rows)) or super().takes_pending_norm(rows)

    def __call__(self, x: StageInput, *arguments: Any, **hints: Any) -> Tensor:
        """Only a fused route gets the `hints`, which change no result."""
        first, norm = (x, None) if isinstance(x, Tensor) else x
        fused = self._fused_with_norm if norm else self._fused
        if fused and fused.has_route(first.shape[0]):
            return fused(first, norm, *self._linear.operands, *arguments, **hints)
        return self._epilogue(self.project(x)[0], *arguments)
