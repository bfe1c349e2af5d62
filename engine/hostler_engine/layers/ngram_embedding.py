# SPDX-License-Identifier: Apache-2.0
"""Qwen3.8-Flash-Next's n-gram embedding. Each stream takes as much of it as its own query asks for.

key, value = projections of table[hash(the n-grams that end at the token)]
score      = RMSNorm(key) . RMSNorm(stream) / sqrt(hidden_size)       # [tokens, streams, 1]
values     = sigmoid(signed square root of score) * value             # [tokens, streams, hidden_size]
streams   += values + SiLU(conv1d(RMSNorm(values)))
"""

import functools

from torch import Tensor

from hostler_api.models.components.ngram_embedding import NGramEmbeddingSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import Embedding
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import NormRope, stream_norm
from hostler_engine.layers.state_ring import CausalConv1d
from hostler_kernels.ops.host_table.op import HOST_TABLE
from hostler_kernels.ops.host_table.reference import HostTableProblem
from hostler_kernels.ops.hyper_connections.op import HC_POST
from hostler_kernels.ops.hyper_connections.reference import HCPostProblem
from hostler_kernels.ops.ngram_embedding.op import NGRAM_IDS
from hostler_kernels.ops.ngram_embedding.reference import NGramProblem
from hostler_kernels.ops.stream_stages.op import NGRAM_GATE
from hostler_kernels.ops.stream_stages.reference import NGramGateProblem, gated_values


class NGramEmbedding:
    def __init__(self, ctx: BuildContext, spec: NGramEmbeddingSpec, prefix: str, hidden_size: int) -> None:
        name = f"{prefix}ngram"

        def norm(part: str) -> NormRope:
            weight = f"{name}_{part}_norm"
            return stream_norm(
                ctx, weight, num_streams=spec.num_streams, hidden_size=hidden_size, eps=spec.norm_eps
            )

        self._hidden_size = hidden_size
        self._multipliers = ctx.parameters.register(f"{name}_multipliers")
        self._head_rows = ctx.parameters.register(f"{name}_head_rows")
        self._head_starts = ctx.parameters.register(f"{name}_head_starts")
        hashing = NGramProblem(
            ctx.device, ctx.dtype, size=spec.max_ngram, heads=len(spec.head_rows), end_token=spec.eos_token_id
        )
        self._ngram_ids = ctx.library.bind(NGRAM_IDS, hashing, ctx.max_tokens)
        self._fp8_scale = ctx.parameters.register(f"{name}_scale") if spec.in_fp8 else None
        table = HostTableProblem(ctx.device, ctx.dtype, width=spec.head_dim, in_fp8=spec.in_fp8)
        self._look_up = ctx.library.bind(HOST_TABLE, table, ctx.max_tokens)
        self._table = Embedding(ctx, *ctx.parameters.names_under(f"{name}_table."))
        self._key_value_proj = Linear(ctx, f"{name}_key", f"{name}_value")
        self._key_norm = norm("key")
        self._query_norm = norm("query")
        self._conv_norm = norm("conv")
        gate = NGramGateProblem(ctx.device, ctx.dtype, spec.num_streams, hidden_size, epsilon=spec.norm_eps)
        self._gate = ctx.library.bind(NGRAM_GATE, gate, ctx.max_tokens)
        # On a single stream, this operator is a plain sum.
        add = HCPostProblem(ctx.device, ctx.dtype, streams=1, hidden_size=spec.num_streams * hidden_size)
        self._add = ctx.library.bind(HC_POST, add, ctx.max_tokens)
        self._conv1d = CausalConv1d(
            ctx, weights=[f"{name}_convolution"], region=name, dilation=spec.max_ngram
        )

    def __call__(self, streams: Tensor, batch: ForwardBatch) -> Tensor:
        """[tokens, streams, hidden_size] -> the same shape"""
        out, normed_values = self._add_values(streams, self._key_value_proj(self._embed(batch)))
        convolved = self._conv1d(normed_values.flatten(1), batch)
        return self._add(out.flatten(1)[:, None], convolved, None, None).view_as(streams)

    def _add_values(self, streams: Tensor, key_value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the streams plus their values, and the values' norms."""
        if self._gate.has_route(streams.shape[0]):
            norms = (self._key_norm, self._query_norm, self._conv_norm)
            return self._gate(streams, key_value, *(norm.weight for norm in norms))
        keys = self._key_norm(key_value[:, : -self._hidden_size])
        values = gated_values(keys, self._query_norm(streams), key_value[:, -self._hidden_size :])
        return streams + values, self._conv_norm(values)

    def _embed(self, batch: ForwardBatch) -> Tensor:
        """Returns [tokens, heads * head_dim]."""
        ids = self._ngram_ids(
            batch.inputs.tokens,
            batch.request_indices,
            batch.positions,
            batch.all_token_ids,
            self._multipliers.value,
            self._head_rows.value,
            self._head_starts.value,
        )
        scale = self._fp8_scale.value if self._fp8_scale else None
        return self._table.through(functools.partial(self._look_up, scale=scale), ids).flatten(1)
