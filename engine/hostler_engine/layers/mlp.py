# SPDX-License-Identifier: Apache-2.0
"""The gated MLP (Shazeer, "GLU Variants Improve Transformer")."""

from dataclasses import replace

from torch import Tensor

from hostler_api.models.components.mlp import MLPSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.fp8_readers import FP8Readers
from hostler_engine.layers.interfaces import StartsWithStage
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.stage import EpilogueStage, StageInput
from hostler_kernels.ops.activation.op import ACTIVATION
from hostler_kernels.ops.activation.reference import ActivationProblem
from hostler_kernels.ops.stages.op import GATED_LINEAR
from hostler_kernels.ops.stages.reference import GatedProblem


class MLP(StartsWithStage):
    """down(activation(gate(x), up(x)))"""

    stage: EpilogueStage

    def __init__(
        self,
        ctx: BuildContext,
        spec: MLPSpec,
        prefix: str,
        *,
        all_reduce: bool = True,
    ) -> None:
        gate_up_proj = Linear(ctx, f"{prefix}gate", f"{prefix}up")
        self._down_proj = Linear(ctx, f"{prefix}down", all_reduce=all_reduce)
        problem = ActivationProblem(
            ctx.device, ctx.dtype, intermediate_size=spec.intermediate_size, activation=spec.activation
        )
        self._activation = ctx.library.bind(ACTIVATION, problem, ctx.max_tokens)
        self._readers = FP8Readers(self._down_proj.fp8_readers, spec.intermediate_size)
        self._fp8_activation = ctx.library.bind(
            ACTIVATION, replace(problem, fp8=self._readers.scheme), ctx.max_tokens
        )
        self.stage = EpilogueStage(
            ctx,
            gate_up_proj,
            self._activate,
            GATED_LINEAR,
            lambda linear: GatedProblem(ctx.device, ctx.dtype, linear, norm=None, activation=problem),
        )

    def __call__(self, x: StageInput, batch: ForwardBatch) -> Tensor:
        return self._down_proj(self.stage(x))

    def _activate(self, gate_up: Tensor) -> Tensor:
        activation = self._fp8_activation if self._readers.read_fp8(gate_up.shape[0]) else self._activation
        return activation(gate_up)
