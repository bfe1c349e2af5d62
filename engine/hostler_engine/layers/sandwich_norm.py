# SPDX-License-Identifier: Apache-2.0
"""Gemma's residual stream: x += RMSNorm(sublayer(RMSNorm(x))), and its per-layer embeddings (PLE).

A sublayer's output norm and its add are fused into the next sublayer's input norm. So a `Residual` is the
stream and an update that has yet to be normed and added, each [tokens, hidden_size]. With PLE a third tensor,
[tokens, layers, size], has every layer's vector p:

    p  = (RMSNorm(projection(embedding)) + sqrt(size) * table[token]) / sqrt(2)
    x += RMSNorm(out(activation(gate(x)) * p[layer]))       # after each layer's feed-forward network
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hostler_api.models.components.sandwich_norm import PLESpec, SandwichNormSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import Embedding
from hostler_engine.layers.interfaces import Connection, Residual, Start
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import AddRMSNorm, NormRope, SandwichNorm
from hostler_engine.layers.residual import DeferredAddStream
from hostler_kernels.ops.activation.op import ACTIVATION
from hostler_kernels.ops.activation.reference import ActivationProblem
from hostler_kernels.ops.norm_rope.reference import Norm

_FFN = "feed_forward"


class SandwichNormStream(DeferredAddStream):
    def __init__(self, ctx: BuildContext, spec: SandwichNormSpec, hidden_size: int) -> None:
        self._ctx = ctx
        self._spec = spec
        self._hidden_size = hidden_size

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        ple = self._spec.ple
        return [(self._hidden_size,), (self._hidden_size,), *([(ple.num_layers, ple.size)] if ple else [])]

    def start(self, embedding: Embedding) -> Start:
        without_ple = super().start(embedding)
        if not self._spec.ple:
            return without_ple
        vectors = _PLEVectors(self._ctx, self._spec.ple, self._spec.norm_eps)

        def with_ple(token_ids: Tensor) -> Residual:
            stream, rows = without_ple(token_ids)
            return stream, rows, vectors(rows, token_ids)

        return with_ple

    def connection(self, name: str, *, follows_embedding: bool = False) -> Connection:
        ctx, spec = self._ctx, self._spec
        eps, zero_centered = spec.norm_eps, spec.zero_centered_norms
        if follows_embedding:
            # The models were trained with this scale in bfloat16, which moves it by up to 0.4%.
            scale = torch.tensor(spec.embedding_scale, dtype=ctx.dtype, device="cpu").item()
            return _Sandwich(
                AddRMSNorm(ctx, f"{name}_norm", eps=eps, scale=scale, zero_centered=zero_centered)
            )
        is_ffn = name.endswith(_FFN)
        add_norm = SandwichNorm(
            ctx,
            f"{name}_update_norm",
            [f"{name}_norm{index or ''}" for index in range(len(spec.ffn_norms) if is_ffn else 1)],
            scale=f"{name}_scale" if spec.has_layer_scalar and not is_ffn else None,
            eps=eps,
            zero_centered=zero_centered,
        )
        if spec.ple and is_ffn:
            return _SandwichAndPLE(add_norm, ctx, spec.ple, layer=spec.layer, eps=eps)
        return _Sandwich(add_norm)


class _Sandwich:
    def __init__(self, add_norm: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._add_norm = add_norm

    def pre(self, residual: Residual) -> tuple[Tensor, tuple[Tensor, ...]]:
        stream, update, *ple_vectors = residual
        return self._add_norm(stream, update), (stream, *ple_vectors)

    def post(self, saved: tuple[Tensor, ...], out: Tensor) -> Residual:
        stream, *ple_vectors = saved
        return stream, out, *ple_vectors


class _SandwichAndPLE(_Sandwich):
    """The connection around a feed-forward network, and then the layer's third sublayer."""

    def __init__(
        self, add_norm: SandwichNorm, ctx: BuildContext, spec: PLESpec, *, layer: int, eps: float
    ) -> None:
        super().__init__(add_norm)
        self._layer = layer
        self._add_normed = SandwichNorm(ctx, f"{layer}.ple_update_norm", eps=eps)
        self._gate_proj = Linear(ctx, f"{layer}.ple_gate")
        self._out_proj = Linear(ctx, f"{layer}.ple_out")
        problem = ActivationProblem(
            ctx.device, ctx.dtype, intermediate_size=spec.size, activation=spec.activation
        )
        self._activation = ctx.library.bind(ACTIVATION, problem, ctx.max_tokens)

    def post(self, saved: tuple[Tensor, ...], out: Tensor) -> Residual:
        stream, ple_vectors = saved
        self._add_normed(stream, out)
        gate_up = torch.cat([self._gate_proj(stream), ple_vectors[:, self._layer]], 1)
        return stream, self._out_proj(self._activation(gate_up)), ple_vectors


class _PLEVectors:
    def __init__(self, ctx: BuildContext, spec: PLESpec, eps: float) -> None:
        self._table = Embedding(ctx, "ple_table").in_copies(ctx, 1)
        self._table_scale = spec.size**0.5
        self._projection = Linear(ctx, "ple_projection")
        self._norm = NormRope(
            ctx, num_heads=spec.num_layers, head_dim=spec.size, norm=Norm(spec.size, eps), weight="ple_norm"
        )

    def __call__(self, embedding: Tensor, token_ids: Tensor) -> Tensor:
        """Returns [tokens, layers, size]. The embedding's scale and the projection's cancel out."""
        vectors = self._norm(self._projection(embedding))
        return vectors.add_(self._table(token_ids).view_as(vectors), alpha=self._table_scale).mul_(0.5**0.5)
