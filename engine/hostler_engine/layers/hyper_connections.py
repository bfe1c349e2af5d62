# SPDX-License-Identifier: Apache-2.0
"""Hyper-connections (Zhu et al., "Hyper-Connections"): the residual is [tokens, streams, hidden_size].

A sublayer reads a learned mix of the streams (`pre`), and each stream takes a learned amount of the
sublayer's output (`post`).
"""

from abc import abstractmethod

import torch
from torch import Tensor

from hostler_api.models.components.residual import GatedHCSpec, MHCSpec, ResidualSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import Embedding
from hostler_engine.layers.interfaces import Connection, Features, FinalNorm, Residual, ResidualStream, Start
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import NormRope, stream_norm
from hostler_kernels.ops.hyper_connections.op import HC_GATE, HC_POST, HC_PRE
from hostler_kernels.ops.hyper_connections.reference import HCGateProblem, HCPostProblem, HCPreProblem
from hostler_kernels.ops.model_ends.op import MEAN_NORM
from hostler_kernels.ops.model_ends.reference import EndNormProblem
from hostler_kernels.ops.norm_rope.reference import Norm
from hostler_kernels.ops.stream_stages.op import FEED_NORM
from hostler_kernels.ops.stream_stages.reference import FeedNormProblem


class _HyperStream(ResidualStream):
    """A settled `Residual` is the one tensor of all streams, each of which starts as the embedding."""

    def __init__(self, ctx: BuildContext, spec: ResidualSpec, hidden_size: int) -> None:
        self._ctx = ctx
        self._num_streams = spec.num_streams
        self._hidden_size = hidden_size

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self._num_streams, self._hidden_size)]

    def start(self, embedding: Embedding) -> Start:
        embed = embedding.in_copies(self._ctx, self._num_streams)
        return lambda token_ids: (embed(token_ids),)

    def from_hidden(self, hidden: Tensor, zeros: Tensor) -> Residual:
        return (hidden,)

    def connection(self, name: str, *, follows_embedding: bool = False) -> Connection:
        return self._connection(name, writes=True)

    def final_norm(self, name: str) -> FinalNorm:
        connection = self._connection(name, writes=False)

        def features(residual: Residual) -> Features:
            normed, (streams, *_) = connection.pre(residual)
            return Features(for_head=normed, for_draft=streams)

        return features

    @abstractmethod
    def _connection(self, name: str, *, writes: bool) -> Connection:
        """One that never `writes` has no weights for `post`."""


class MHCStream(_HyperStream):
    def __init__(self, ctx: BuildContext, spec: MHCSpec, hidden_size: int) -> None:
        super().__init__(ctx, spec, hidden_size)
        self._spec = spec

    def final_norm(self, name: str) -> FinalNorm:
        if not self._spec.ends_in_mean:
            return super().final_norm(name)
        ctx = self._ctx
        rms = Norm(self._hidden_size, self._spec.norm_eps)
        norm = NormRope(ctx, num_heads=1, head_dim=rms.size, norm=rms, weight=f"{name}_norm")
        stage = EndNormProblem(ctx.device, ctx.dtype, rms, self._num_streams)
        mean_norm = ctx.library.bind(MEAN_NORM, stage, ctx.max_tokens)

        def features(residual: Residual) -> Features:
            (streams,) = residual
            is_fused = mean_norm.has_route(len(streams))
            normed = mean_norm(streams, norm.weight) if is_fused else norm(streams.mean(1))[:, 0]
            return Features(for_head=normed, for_draft=normed)

        return features

    def _connection(self, name: str, *, writes: bool) -> Connection:
        return MHC(self._ctx, self._spec, name, hidden_size=self._hidden_size, writes=writes)


class GatedHCStream(_HyperStream):
    """After a sublayer, a `Residual` also has its output and logits, which the next connection feeds in."""

    registers_mixer_first = True

    def __init__(self, ctx: BuildContext, spec: GatedHCSpec, hidden_size: int) -> None:
        super().__init__(ctx, spec, hidden_size)
        self._spec = spec
        post = HCPostProblem(
            ctx.device,
            ctx.dtype,
            streams=spec.num_streams,
            hidden_size=hidden_size,
            max_weight=2,
            logit_scale=1 / spec.num_streams,
        )
        self._hc_post = ctx.library.bind(HC_POST, post, ctx.max_tokens)
        stage = FeedNormProblem(ctx.device, ctx.dtype, post, epsilon=spec.norm_eps)
        self._feed_norm = ctx.library.bind(FEED_NORM, stage, ctx.max_tokens)

    def settled(self, residual: Residual) -> Residual:
        if len(residual) == 1:
            return residual
        streams, update, logits = residual
        return (self._hc_post(streams, update, logits, None),)

    def settled_and_normed(self, residual: Residual, norm: NormRope) -> tuple[Tensor, Tensor]:
        """Returns the streams and their norms, each [tokens, streams, hidden_size]."""
        if len(residual) > 1 and self._feed_norm.has_route(residual[0].shape[0]):
            streams, update, logits = residual
            return self._feed_norm(streams, update, logits, norm.weight)
        (streams,) = self.settled(residual)
        return streams, norm(streams)

    def _connection(self, name: str, *, writes: bool) -> Connection:
        return GatedHC(self._ctx, self._spec, name, self, hidden_size=self._hidden_size, writes=writes)


class MHC:
    """DeepSeek V4's connection, from "mHC: Manifold-Constrained Hyper-Connections".

    pre, post, mix = projections of RMSNorm(all streams)   # [streams], [streams], [streams, streams]
    x       = RMSNorm(sigmoid(pre) . streams)
    streams = Sinkhorn(mix)' streams + 2 sigmoid(post) sublayer(x)
    """

    def __init__(
        self, ctx: BuildContext, spec: MHCSpec, name: str, *, hidden_size: int, writes: bool
    ) -> None:
        self._projection = ctx.parameters.register(f"{name}_scores")
        self._scales = ctx.parameters.register(f"{name}_scales")
        self._bases = ctx.parameters.register(f"{name}_bases")
        self._norm_weight = ctx.parameters.register(f"{name}_norm")
        pre = HCPreProblem(
            ctx.device,
            ctx.dtype,
            streams=spec.num_streams,
            hidden_size=hidden_size,
            epsilon=spec.norm_eps,
            floor=spec.hc_eps,
            sinkhorn_iters=spec.sinkhorn_iters if writes else 0,
        )
        self._hc_pre = ctx.library.bind(HC_PRE, pre, ctx.max_tokens)
        if writes:
            post = HCPostProblem(
                ctx.device,
                ctx.dtype,
                streams=spec.num_streams,
                hidden_size=hidden_size,
                max_weight=2,
                logit_scale=1,
                mixes=True,
            )
            self._hc_post = ctx.library.bind(HC_POST, post, ctx.max_tokens)

    def pre(self, residual: Residual) -> tuple[Tensor, tuple[Tensor, ...]]:
        (streams,) = residual
        x, *post_and_mix = self._hc_pre(
            streams, self._projection.value, self._scales.value, self._bases.value, self._norm_weight.value
        )
        return x, (streams, *post_and_mix)

    def post(self, saved: tuple[Tensor, ...], out: Tensor) -> Residual:
        streams, post_logits, mix = saved
        return (self._hc_post(streams, out, post_logits, mix),)


class GatedHC:
    """Qwen3.8-Flash-Next's connection. With n streams:

    normed     = RMSNorm(each stream)
    gate, post = projections of normed                     # [gate_lora_rank], [streams]
    x          = mean over streams of sigmoid(W_up SiLU(gate / n)) * normed
    streams   += 2 sigmoid(post / n) sublayer(x)
    """

    def __init__(
        self,
        ctx: BuildContext,
        spec: GatedHCSpec,
        name: str,
        stream: GatedHCStream,
        *,
        hidden_size: int,
        writes: bool,
    ) -> None:
        self._stream = stream
        self._gate_lora_rank = spec.gate_lora_rank
        self._norm = stream_norm(
            ctx, f"{name}_norm", num_streams=spec.num_streams, hidden_size=hidden_size, eps=spec.norm_eps
        )
        projections = [f"{name}_mix_down", f"{name}_feed"] if writes else [f"{name}_mix_down"]
        self._down_proj = Linear(ctx, *projections, out_dtype=torch.float32)
        self._up_weight = ctx.parameters.register(f"{name}_mix_up")
        gate = HCGateProblem(
            ctx.device,
            ctx.dtype,
            streams=spec.num_streams,
            hidden_size=hidden_size,
            low_rank=spec.gate_lora_rank,
        )
        self._hc_gate = ctx.library.bind(HC_GATE, gate, ctx.max_tokens)

    def pre(self, residual: Residual) -> tuple[Tensor, tuple[Tensor, ...]]:
        streams, normed = self._stream.settled_and_normed(residual, self._norm)
        projected = self._down_proj(normed.flatten(1))
        x = self._hc_gate(normed, projected[:, : self._gate_lora_rank], self._up_weight.value)
        post_logits = projected[:, self._gate_lora_rank :][:, : streams.shape[1]]  # Padding may follow.
        return x, (streams, post_logits)

    def post(self, saved: tuple[Tensor, ...], out: Tensor) -> Residual:
        streams, post_logits = saved
        return streams, out, post_logits
