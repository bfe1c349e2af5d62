# SPDX-License-Identifier: Apache-2.0
"""DeepSeek V4. Its residual is several streams, [tokens, streams, hidden], which each sublayer also mixes."""

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from hostler_api.models.deepseek_v4 import CompressedDecoder
from hostler_engine.models.attention import angle_table
from hostler_engine.models.compressed_attention import CompressedAttention
from hostler_engine.models.context import Context
from hostler_engine.models.experts import Experts
from hostler_engine.models.layers import Heads, Linear
from hostler_engine.models.model import Features, Model, StreamsModel
from hostler_engine.models.workshop import Workshop
from hostler_kernels.norm_rotate import Norm
from hostler_kernels.streams import STREAM_WEIGHTS, StreamsProblem


class _Reader:
    """Scores a token's streams together, in float32, and norms a weighted sum of them."""

    def __init__(self, shop: Workshop, model: CompressedDecoder, name: str) -> None:
        self._weight, self.scales, self.bases = (
            shop.parameters.claim(f"{name}_{part}") for part in ("scores", "scales", "bases")
        )
        self._norm = Heads(
            shop, 1, model.hidden_size, f"{name}_norm", Norm(model.hidden_size, model.norm_epsilon)
        )
        self._epsilon, self._floor = model.norm_epsilon, model.stream_epsilon

    def scores(self, streams: Tensor) -> Tensor:
        flat = streams.flatten(1).float()
        return linear(rms_norm(flat, flat.shape[1:], eps=self._epsilon), self._weight.value)

    def read(self, streams: Tensor, weights: Tensor) -> Tensor:
        return self._norm((weights[..., None] * streams).sum(1).to(streams.dtype))[:, 0]

    def __call__(self, streams: Tensor) -> Tensor:
        return self.read(
            streams,
            torch.addcmul(self.bases.value, self.scores(streams), self.scales.value).sigmoid() + self._floor,
        )


class Block:
    def __init__(self, shop: Workshop, model: CompressedDecoder, layer: int, angles: Tensor) -> None:
        self._sublayers = (
            (_Reader(shop, model, f"{layer}.attention"), CompressedAttention(shop, model, layer, angles)),
            (_Reader(shop, model, f"{layer}.feed_forward"), Experts(shop, layer, model.mixture)),
        )
        problem = StreamsProblem(
            shop.device, shop.dtype, model.streams, model.sinkhorn_rounds, model.stream_epsilon
        )
        self._weigh = shop.library.bind(STREAM_WEIGHTS, problem, shop.max_tokens)

    def __call__(self, streams: Tensor, context: Context) -> Tensor:
        for reader, sublayer in self._sublayers:
            reading, feeding, mixing = self._weigh(
                reader.scores(streams), reader.scales.value, reader.bases.value
            )
            fed = (
                feeding.to(streams.dtype)[..., None]
                * sublayer(reader.read(streams, reading), context)[:, None]
            )
            streams = fed.baddbmm_(mixing.to(streams.dtype).mT, streams)
        return streams


class CompressedModel(StreamsModel):
    def __init__(self, shop: Workshop, model: CompressedDecoder, layers: range) -> None:
        super().__init__(shop, model, layers)
        near, far = angle_table(shop, model.rotary), angle_table(shop, model.compressed_rotary)
        self._blocks = [Block(shop, model, layer, far if model.ratios[layer] else near) for layer in layers]
        if self.is_last:
            self._final = _Reader(shop, model, "final")
        if self.is_last and model.drafts:
            self.draft = DraftLayer(shop, model, self, near)


class DraftLayer:
    def __init__(self, shop: Workshop, model: CompressedDecoder, target: Model, angles: Tensor) -> None:
        self._embedding, norm = target.embedding, Norm(model.hidden_size, model.norm_epsilon)
        self._embedding_norm = Heads(shop, 1, norm.size, "draft.embedding_norm", norm)
        self._hidden_norm = Heads(shop, model.streams, norm.size, "draft.hidden_norm", norm)
        self._from_embedding = Linear(shop, "draft.embedding")
        self._from_hidden = Linear(shop, "draft.hidden", max_rows=model.streams * shop.max_tokens)
        self._block = Block(shop, model, model.layers, angles)
        self._final = _Reader(shop, model, "draft.final")

    def __call__(self, hidden: Tensor, following: Tensor, context: Context) -> Features:
        embedded = self._embedding(following) * (context.batch.positions > 0)[:, None]
        streams = self._from_hidden(self._hidden_norm(hidden).flatten(0, 1)).view_as(hidden)
        streams = self._block(
            streams + self._from_embedding(self._embedding_norm(embedded)[:, 0])[:, None], context
        )
        return Features(self._final(streams), streams)
