# SPDX-License-Identifier: Apache-2.0
"""The pre-norm decoder of Llama, Mistral, Qwen and Granite."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_api.models import Decoder
from hostler_engine.models.attention import Attention, angle_table
from hostler_engine.models.experts import Experts
from hostler_engine.models.layers import AddNorm, Embedding, FeedForward, Linear
from hostler_engine.models.workshop import Workshop
from hostler_kernels.rows import Batch

LOGIT_ROWS = 256  # at once, or the step's chunks if those are more


class Stream(NamedTuple):
    """What passes between layers. Each norm first adds the pending update to the residual."""

    residual: Tensor
    update: Tensor


class Block:
    def __init__(self, shop: Workshop, model: Decoder, layer: int, angles: Tensor) -> None:
        incoming_scale = model.residual_scale if layer else model.embedding_scale
        mixture = model.mixture_at(layer)
        self._attention_norm = AddNorm(shop, f"{layer}.attention_norm", model.norm_epsilon, incoming_scale)
        self._attention = Attention(shop, model, layer, angles)
        self._feed_forward_norm = AddNorm(
            shop, f"{layer}.feed_forward_norm", model.norm_epsilon, model.residual_scale
        )
        self._feed_forward = Experts(shop, layer, mixture) if mixture else FeedForward(shop, layer)

    def __call__(self, stream: Stream, batch: Batch, cache: Tensor) -> Stream:
        residual, update = stream
        update = self._attention(self._attention_norm(residual, update), batch, cache)
        return Stream(residual, self._feed_forward(self._feed_forward_norm(residual, update)))


class DecoderModel:
    """Any range of the layers. The range with the first also embeds, and that with the last has the head."""

    def __init__(self, shop: Workshop, model: Decoder, layers: range) -> None:
        angles = angle_table(shop, model.rotary)
        if layers.start == 0:
            self._embedding = Embedding(shop, "embedding")
        self._blocks = [Block(shop, model, layer, angles) for layer in layers]
        if layers.stop == model.layers:
            self._final_norm = AddNorm(shop, "final_norm", model.norm_epsilon, model.residual_scale)
            head = "embedding" if model.tied_head else "head"
            self._head = Linear(shop, head, precise=True, max_rows=max(LOGIT_ROWS, shop.max_chunks))
            self._logit_scale = model.logit_scale

    def embed(self, tokens: Tensor) -> Stream:
        embedded = self._embedding(tokens)
        return Stream(torch.zeros_like(embedded), embedded)

    def __call__(self, stream: Stream, batch: Batch, caches: Sequence[Tensor]) -> Stream:
        for block, cache in zip(self._blocks, caches, strict=True):
            stream = block(stream, batch, cache)
        return stream

    def features(self, stream: Stream) -> Tensor:
        return self._final_norm(*stream)

    def logits(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mul(self._head(features), self._logit_scale, out=out)
