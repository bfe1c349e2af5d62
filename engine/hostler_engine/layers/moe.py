# SPDX-License-Identifier: Apache-2.0
"""A mixture of experts (MoE), with a shared expert as in "DeepSeekMoE".

    topk_ids, topk_weights = route(router(x))
    out = sum over k of topk_weights[k] * expert[topk_ids[k]](x) + shared_expert(x)

TP splits every expert's intermediate size, so one all-reduce ends the layer.
"""

from typing import Any

import torch
from torch import Tensor

from hostler_api.models.components.mlp import MLPSpec
from hostler_api.models.components.moe import MoESpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import RowLookup
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.fp8_readers import FP8Reader
from hostler_engine.layers.interfaces import StartsWithStage
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.mlp import MLP
from hostler_engine.layers.stage import PendingNorm, Stage, StageInput
from hostler_engine.weights.parameters import Parameter
from hostler_engine.weights.shards import unsupported
from hostler_kernels.formats.exl3 import MixedEXL3
from hostler_kernels.ops.hyper_connections.op import HC_POST
from hostler_kernels.ops.hyper_connections.reference import HCPostProblem
from hostler_kernels.ops.moe.exl3.op import EXL3_EXPERTS
from hostler_kernels.ops.moe.exl3.reference import EXL3ExpertsProblem
from hostler_kernels.ops.moe.experts.op import EXPERTS
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.ops.moe.routing.op import ROUTING
from hostler_kernels.ops.moe.routing.reference import RoutingProblem
from hostler_kernels.ops.stages.op import ROUTED_EXPERTS
from hostler_kernels.ops.stages.reference import EmbedProblem, RoutedExpertsProblem
from hostler_kernels.runtime.kernel import Kernel
from hostler_kernels.runtime.side_stream import with_side_stream


class MoE(StartsWithStage):
    def __init__(self, ctx: BuildContext, spec: MoESpec, prefix: str) -> None:
        self._spec = spec
        self._device = ctx.device
        self._tp_group = ctx.tp_group
        # The shared expert's gate is one more output of the router.
        gates = [f"{prefix}shared_share"] if spec.gates_shared_expert else []
        self._router = Linear(ctx, f"{prefix}router", *gates, out_dtype=torch.float32)
        self.stage = Stage(ctx, self._router)
        self._expert_weights = _register_experts(ctx, prefix)
        self._expert_biases: list[Parameter | None] = (
            _register_biases(ctx, prefix) if spec.bias else [None, None]
        )
        routing = RoutingProblem(
            ctx.device,
            ctx.dtype,
            num_experts=spec.num_experts,
            top_k=spec.top_k,
            renormalize=spec.renormalize,
            scoring=spec.scoring,
            scale=spec.routed_scale,
            hashed=spec.hash_vocab_size is not None,
            num_groups=spec.num_groups,
            top_groups=spec.top_groups,
            score_scale=spec.score_scale,
            scales_experts=spec.scales_experts,
        )
        self._select_experts = ctx.library.bind(ROUTING, routing, ctx.max_tokens)
        self._experts = _bind_experts(ctx, spec, self._expert_weights, self._expert_biases)
        self._top_k_and_experts: Kernel[Any, ..., Tensor] | None = None
        if isinstance(self._experts.problem, ExpertsProblem):
            stage = RoutedExpertsProblem(ctx.device, ctx.dtype, routing, self._experts.problem)
            self._top_k_and_experts = ctx.library.bind(ROUTED_EXPERTS, stage, ctx.max_tokens)
        register = ctx.parameters.register
        self._correction_bias = register(f"{prefix}expert_bias") if spec.has_correction_bias else None
        self._expert_scales = register(f"{prefix}expert_scales") if spec.scales_experts else None
        self._hash_table = register(f"{prefix}experts_by_token") if spec.hash_vocab_size else None
        if self._hash_table:
            lookup = EmbedProblem(ctx.device, ctx.dtype, spec.top_k, with_zeros=False, holds_ids=True)
            self._look_up_experts = RowLookup(ctx, lookup)

        self._shared_expert: MLP | None = None
        if spec.shared_intermediate_size:
            shared = MLPSpec(intermediate_size=spec.shared_intermediate_size, activation=spec.activation)
            self._shared_expert = MLP(ctx, shared, f"{prefix}shared_", all_reduce=False)
            # On a single stream, this operator is routed + sigmoid(gate) * shared.
            gated_add = HCPostProblem(
                ctx.device,
                ctx.dtype,
                streams=1,
                hidden_size=self._expert_weights[-1].shape[1],
                logit_scale=1 if spec.gates_shared_expert else None,
            )
            self._gated_add = ctx.library.bind(HC_POST, gated_add, ctx.max_tokens)

    def __call__(self, x: StageInput, batch: ForwardBatch, router_input: Tensor | None = None) -> Tensor:
        logits = None
        if isinstance(x, PendingNorm):  # The router's stage makes the experts' input, so it goes first.
            logits, x = self.stage.project(x)

        def routed_experts() -> tuple[Tensor, Tensor]:
            own = self._router(x if router_input is None else router_input) if logits is None else logits
            return self._routed_experts(x, own[:, : self._spec.num_experts], batch), own

        shared_expert = self._shared_expert
        if shared_expert is None:
            return self._tp_group.all_reduce(routed_experts()[0])
        routed_and_logits, shared = with_side_stream(
            self._device, routed_experts, lambda: shared_expert(x, batch)
        )
        routed, all_logits = routed_and_logits
        gates = self._spec.gates_shared_expert
        shared_gate = all_logits.narrow(1, self._spec.num_experts, 1) if gates else None
        return self._tp_group.all_reduce(self._gated_add(routed[:, None], shared, shared_gate, None)[:, 0])

    def _routed_experts(self, x: Tensor, scores: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns their weighted sum. `scores` is [tokens, experts]."""
        if self._hash_table:
            ids_or_bias: Tensor | None = self._look_up_experts(batch.inputs.tokens, self._hash_table.value)[1]
        else:
            by_expert = self._correction_bias or self._expert_scales
            ids_or_bias = by_expert.value if by_expert else None
        weights = (weight.packed for weight in self._expert_weights)
        biases = (bias.value if bias else None for bias in self._expert_biases)
        if self._top_k_and_experts and self._top_k_and_experts.has_route(x.shape[0]):
            return self._top_k_and_experts(x, scores, ids_or_bias, *weights, *biases)
        return self._experts(x, *self._select_experts(scores, ids_or_bias), *weights, *biases)


def _register_experts(ctx: BuildContext, prefix: str) -> list[Parameter]:
    """Returns gate-up and down, or all three by themselves if their format cannot be fused."""
    gate, up, down = (f"{prefix}{name}" for name in ("gate", "up", "down"))
    if ctx.parameters.format_of(down).joins:
        return [ctx.parameters.register(gate, up), ctx.parameters.register(down)]
    return [ctx.parameters.register(name) for name in (gate, up, down)]


def _register_biases(ctx: BuildContext, prefix: str) -> list[Parameter | None]:
    """Returns the biases of gate-up and down. Ranks hold partial sums of down, so only one adds that."""
    gate_up = ctx.parameters.register(f"{prefix}gate.bias", f"{prefix}up.bias")
    return [gate_up, ctx.parameters.register(f"{prefix}down.bias") if ctx.tp_group.rank == 0 else None]


def _bind_experts(
    ctx: BuildContext, spec: MoESpec, weights: list[Parameter], biases: list[Parameter | None]
) -> Kernel[Any, ..., Tensor]:
    has_gate_up_bias, has_down_bias = (bias is not None for bias in biases)
    down = weights[-1]
    _, hidden_size, intermediate_size = down.shape
    exl3_formats = tuple(weight.format for weight in weights if isinstance(weight.format, MixedEXL3))
    if len(exl3_formats) == len(weights):
        exl3_problem = EXL3ExpertsProblem(
            ctx.device,
            ctx.dtype,
            num_experts=spec.num_experts,
            top_k=spec.top_k,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            formats=exl3_formats,
            decode_window=ctx.decode_window,
            arena_rows=ctx.arena_rows,
            arena=ctx.arena,
            activation=spec.activation,
            has_gate_up_bias=has_gate_up_bias,
            has_down_bias=has_down_bias,
        )
        return ctx.library.bind(EXL3_EXPERTS, exl3_problem, ctx.max_tokens)
    gate_up = weights[0]
    if len(weights) > 2:
        formats = ", ".join(weight.format.name for weight in weights)
        raise unsupported(down.parts[0], f"differs in format from its expert's other matrices ({formats})")
    problem = ExpertsProblem(
        ctx.device,
        ctx.dtype,
        num_experts=spec.num_experts,
        top_k=spec.top_k,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        format=gate_up.format,
        down_format=None if down.format == gate_up.format else down.format,
        hidden_padding=hidden_size - down.parts[0].shape[1],
        activation=spec.activation,
        has_gate_up_bias=has_gate_up_bias,
        has_down_bias=has_down_bias,
        activations=ctx.parameters.activations_of(gate_up, down),
    )
    kernel = ctx.library.bind(EXPERTS, problem, ctx.max_tokens)
    gate_up.layout, down.layout = kernel.problem.formats
    ctx.fp8_readers.append(FP8Reader(kernel, hidden_size, problem.schemes[0]))
    return kernel
