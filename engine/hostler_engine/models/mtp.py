# SPDX-License-Identifier: Apache-2.0
"""The draft layer of multi-token prediction (MTP; the DeepSeek-V3 report).

From the hidden state of token i and the embedding of token i + 1, it predicts token i + 2:

    h = join(RMSNorm(embedding), RMSNorm(hidden))
    features = final_norm(decoder_layer(h))       # The model's own head turns these into logits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hostler_api.models.spec import ModelSpec, MTPSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.embedding import Embedding
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import NormRope
from hostler_engine.models.decoder_layer import DecoderLayer, HiddenStates, residual_stream
from hostler_kernels.ops.hyper_connections.op import HC_POST
from hostler_kernels.ops.hyper_connections.reference import HCPostProblem
from hostler_kernels.ops.model_ends.op import JOIN_NORMS
from hostler_kernels.ops.model_ends.reference import EndNormProblem
from hostler_kernels.ops.norm_rope.reference import Norm


class MTPOutput(NamedTuple):
    for_head: Tensor  # [tokens, hidden_size]
    hidden: Tensor  # The next draft starts from this.
    topk_indices: Tensor | None  # [tokens, topk], if the next drafts are to reuse the indexer's choice.


class MTPLayer:
    def __init__(self, ctx: BuildContext, model: ModelSpec, spec: MTPSpec, embedding: Embedding) -> None:
        self._spec = spec
        self._embed = embedding.beside_zeros(ctx, masks_first_token=spec.masks_first_token)
        hidden_size = model.hidden_size
        num_streams = spec.layer.residual.num_streams
        whole = Norm(hidden_size, spec.norm_eps, offset=1 if spec.zero_centered_norms else 0.0)
        self._embedding_norm = NormRope(
            ctx, num_heads=1, head_dim=hidden_size, norm=whole, weight="draft.embedding_norm"
        )
        num_norms = 1 if spec.stream_norms == "one" else num_streams
        norm_size = num_streams * hidden_size // num_norms
        norm = whole._replace(size=norm_size, by_head=spec.stream_norms == "separate")
        self._hidden_norm = NormRope(
            ctx, num_heads=num_norms, head_dim=norm_size, norm=norm, weight="draft.hidden_norm"
        )
        if spec.join == "concat":
            self._eh_proj = Linear(ctx, "draft.join")
            join = EndNormProblem(ctx.device, ctx.dtype, whole)
            self._join_norms = ctx.library.bind(JOIN_NORMS, join, ctx.max_tokens)
        else:
            self._e_proj = Linear(ctx, "draft.embedding")
            self._h_proj = Linear(ctx, "draft.hidden", max_rows=num_streams * ctx.max_tokens)
            add = HCPostProblem(ctx.device, ctx.dtype, streams=num_streams, hidden_size=hidden_size)
            self._add_to_streams = ctx.library.bind(HC_POST, add, ctx.max_tokens)
        self._stream = residual_stream(ctx, spec.layer.residual, hidden_size)
        self._layer = DecoderLayer(ctx, model, model.num_layers)
        self._final_norm = self._stream.final_norm("draft.final")

    def __call__(
        self, hidden: Tensor, next_token_ids: Tensor, batch: ForwardBatch, topk_indices: Tensor | None = None
    ) -> MTPOutput:
        """`hidden` is [tokens, hidden_size], or under hyper-connections [tokens, streams, hidden_size]."""
        zeros, embedding = self._embed(next_token_ids, batch.positions)
        residual = self._stream.from_hidden(self._join(embedding, hidden), zeros)
        residual, topk_indices = self._layer(HiddenStates(residual, topk_indices), batch)
        features = self._final_norm(residual)
        return MTPOutput(features.for_head, features.for_draft, topk_indices)

    def _join(self, embedding: Tensor, hidden: Tensor) -> Tensor:
        """Joins the norms of the embedding and of the hidden state, in the shape of the latter."""
        if self._spec.join == "concat":
            return self._eh_proj(self._side_by_side(embedding, hidden))
        from_embedding = self._e_proj(self._embedding_norm(embedding)[:, 0])
        each_stream = self._hidden_norm(hidden.flatten(1)).view(-1, hidden.shape[-1])
        streams = self._h_proj(each_stream).view(len(hidden), -1, hidden.shape[-1])
        return self._add_to_streams(streams, from_embedding, None, None).view_as(hidden)

    def _side_by_side(self, embedding: Tensor, hidden: Tensor) -> Tensor:
        """Returns their norms, [tokens, 2 x hidden_size]."""
        if self._join_norms.has_route(len(hidden)):
            return self._join_norms(embedding, hidden, self._embedding_norm.weight, self._hidden_norm.weight)
        return torch.cat([self._embedding_norm(embedding), self._hidden_norm(hidden)], 2)[:, 0]
