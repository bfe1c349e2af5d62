# SPDX-License-Identifier: Apache-2.0
"""Gated DeltaNet (GDN; Yang et al., "Gated Delta Networks") and Kimi Delta Attention (KDA; "Kimi Linear").

Each head keeps a state S of [k_dim, v_dim]:

    qkv, b, a, z = projections of x
    q, k, v      = SiLU(conv1d(qkv)), with q and k scaled to unit length
    S           *= exp(-exp(A_log) softplus(a + dt_bias))
    S           += sigmoid(b) k (v - S'k)'
    out          = o_proj(RMSNorm(S'q / sqrt(k_dim)) * gate(z))     # The gate is a sigmoid or a SiLU.

In GDN, a is one number for each head. In KDA it has one for each row of S, and a and z are of low rank.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hostler_api.models.components.delta_net import DeltaNetSpec, GatedDeltaNetSpec, KDASpec
from hostler_api.models.region import NUM_ACCEPTED_DRAFTS
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.interfaces import MixerOutput
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.state_ring import CausalConv1d, StateRing
from hostler_kernels.ops.gated_delta.op import GATED_DELTA_RULE
from hostler_kernels.ops.gated_delta.reference import DeltaStep, GatedDeltaProblem
from hostler_kernels.ops.norm_rope.reference import Norm
from hostler_kernels.runtime.side_stream import with_side_stream


class GatedDeltaNet:
    def __init__(self, ctx: BuildContext, spec: GatedDeltaNetSpec, prefix: str) -> None:
        self._device = ctx.device
        self._z_size = spec.v_size
        qkv, b, a, z = (prefix + name for name in ("qkv", "b", "a", "z"))
        is_paired = spec.pairs_projections and not ctx.parameters.can_fuse(qkv, b, a, z)
        self._in_proj = Linear(ctx, qkv, z) if is_paired else Linear(ctx, qkv, b, a, z)
        self._gates_proj = Linear(ctx, b, a) if is_paired else None
        self._recurrence = _Recurrence(
            ctx,
            spec,
            prefix,
            convolutions=[f"{prefix}convolution"],
            gates_apart=(spec.gates_size,) if is_paired else (),
        )

    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        gates: tuple[Tensor, ...] = ()
        if gates_proj := self._gates_proj:
            projected, gates = with_side_stream(
                self._device, lambda: self._in_proj(x), lambda: (gates_proj(x),)
            )
        else:
            projected = self._in_proj(x)
        return self._recurrence(projected[:, : -self._z_size], gates, projected[:, -self._z_size :], batch)


class KDA:
    def __init__(self, ctx: BuildContext, spec: KDASpec, prefix: str) -> None:
        self._device = ctx.device
        self._qkv_proj = Linear(ctx, f"{prefix}q", f"{prefix}k", f"{prefix}v")
        self._b_proj = Linear(ctx, f"{prefix}b")
        self._down_proj = Linear(ctx, f"{prefix}a_down", f"{prefix}z_down")
        self._up_proj = Linear(ctx, f"{prefix}a_up", f"{prefix}z_up", grouped=True)
        self._recurrence = _Recurrence(
            ctx,
            spec,
            prefix,
            convolutions=[f"{prefix}{name}_convolution" for name in "qkv"],
            gates_apart=(self._b_proj.out_features, spec.gates_size - self._b_proj.out_features),
            lower_bound=spec.lower_bound,
        )

    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        def gates_and_z() -> tuple[tuple[Tensor, Tensor], Tensor]:
            a, z = self._up_proj(self._down_proj(x)).chunk(2, 1)
            return (self._b_proj(x), a), z

        # In a CUDA graph, the small products run beside the large one.
        qkv, small = with_side_stream(self._device, lambda: self._qkv_proj(x), gates_and_z)
        return self._recurrence(qkv, *small, batch)


class _Recurrence:
    """All that follows the first projections: the convolution, the delta rule, the gated norm and o_proj."""

    def __init__(
        self,
        ctx: BuildContext,
        spec: DeltaNetSpec,
        prefix: str,
        *,
        convolutions: Sequence[str],
        gates_apart: tuple[int, ...],
        lower_bound: float | None = None,
    ) -> None:
        self._state_region = f"{prefix}state"
        self._conv1d = CausalConv1d(
            ctx,
            weights=convolutions,
            region=f"{prefix}convolved",
            passthrough=spec.gates_size,
            appends=gates_apart,
        )
        self._pending_drafts = StateRing(ctx, f"{prefix}pending")
        self._a_log = ctx.parameters.register(f"{prefix}log_rates")
        self._dt_bias = ctx.parameters.register(f"{prefix}time_bias")
        problem = GatedDeltaProblem(
            ctx.device,
            ctx.dtype,
            key_heads=spec.num_k_heads,
            heads=spec.num_v_heads,
            key_dim=spec.k_head_dim,
            value_dim=spec.v_head_dim,
            draft_depth=ctx.draft_depth,
            decays_by_channel=spec.decays_by_channel,
            lower_bound=lower_bound,
        )
        self._delta_rule = ctx.library.bind(GATED_DELTA_RULE, problem, ctx.max_tokens)
        self._gated_norm = NormRope(
            ctx,
            num_heads=spec.num_v_heads,
            head_dim=spec.v_head_dim,
            norm=Norm(spec.v_head_dim, spec.norm_eps),
            weight=f"{prefix}value_norm",
            gated=True,
            silu_gate=spec.output_gate == "silu",
        )
        self._o_proj = Linear(ctx, f"{prefix}o")

    def __call__(
        self, projected: Tensor, gates: tuple[Tensor, ...], z: Tensor, batch: ForwardBatch
    ) -> MixerOutput:
        """Each is [tokens, size]. `projected` holds q, k and v, and then b and a unless `gates` do."""
        qkvba = self._conv1d(projected, batch, gates)
        # The stored state never includes drafts. The operator first applies those that were accepted since.
        step = DeltaStep(
            plan=batch.inputs.plan,
            num_decodes=batch.inputs.num_decodes,
            positions=batch.positions,
            ring=self._pending_drafts.view(batch),
            num_accepted_drafts=batch.caches[NUM_ACCEPTED_DRAFTS.name].view(torch.int32),
            save_ends=batch.save_ends,
        )
        states = batch.caches[self._state_region]  # float32 [requests, v_heads, k_dim, v_dim]
        out = self._delta_rule(qkvba, states, step, self._a_log.value.flatten(), self._dt_bias.value)
        if batch.num_drafts:
            self._pending_drafts.update(qkvba, batch)
        return MixerOutput(self._o_proj(self._gated_norm(out, gates=z.view_as(out)).flatten(1)))
