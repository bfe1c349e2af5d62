# SPDX-License-Identifier: Apache-2.0
"""Qwen3.8-Flash-Next. Its residual is [tokens, streams, hidden], which each sublayer gates."""

from torch import Tensor

from hostler_api.models.qwen4 import HybridDecoder
from hostler_engine.models.attention import angle_table
from hostler_engine.models.context import Context
from hostler_engine.models.delta_net import DeltaNet
from hostler_engine.models.experts import Experts
from hostler_engine.models.group_attention import GroupAttention
from hostler_engine.models.layers import Heads, Linear
from hostler_engine.models.model import Features, Model, StreamsModel
from hostler_engine.models.ngram_embedding import NGramEmbedding
from hostler_engine.models.workshop import Workshop
from hostler_kernels.norm_rotate import Norm
from hostler_kernels.streams import FEED_STREAMS, GATE_STREAMS, FeedProblem, GateProblem


class Mixer:
    """Gives a sublayer's input, and the logits for the share of its output that each stream takes."""

    def __init__(self, shop: Workshop, model: HybridDecoder, name: str) -> None:
        self._rank, size = model.mixing_rank, model.hidden_size
        self._norm = Heads(
            shop, model.streams, size, f"{name}_norm", Norm(size, model.norm_epsilon, offset=1, by_head=True)
        )
        self._down = Linear(
            shop,
            *(part for part in (f"{name}_mix_down", f"{name}_feed") if part in shop.parameters),
            precise=True,
        )
        self._up = shop.parameters.claim(f"{name}_mix_up")
        problem = GateProblem(shop.device, shop.dtype, model.streams, size, self._rank)
        self._gate = shop.library.bind(GATE_STREAMS, problem, shop.max_tokens)

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm(streams)
        down = self._down(normed.flatten(1))
        return self._gate(normed, down[:, : self._rank], self._up.value), down[:, self._rank :]


class Block:
    def __init__(self, shop: Workshop, model: HybridDecoder, layer: int, angles: Tensor) -> None:
        self._ngrams = [NGramEmbedding(shop, model, each) for each in model.ngrams if each.layer == layer]
        attention = (
            DeltaNet(shop, model, layer)
            if layer in model.delta_layers
            else GroupAttention(shop, model, layer, angles)
        )
        self._sublayers = (
            (Mixer(shop, model, f"{layer}.attention"), attention),
            (Mixer(shop, model, f"{layer}.feed_forward"), Experts(shop, layer, model.mixture)),
        )
        problem = FeedProblem(shop.device, shop.dtype, model.streams, model.hidden_size, 2, 1 / model.streams)
        self._feed = shop.library.bind(FEED_STREAMS, problem, shop.max_tokens)

    def __call__(self, streams: Tensor, context: Context) -> Tensor:
        for embedding in self._ngrams:
            streams = embedding(streams, context)
        for mix, sublayer in self._sublayers:
            rows, logits = mix(streams)
            streams = self._feed(streams, sublayer(rows, context), logits, None)
        return streams


class HybridModel(StreamsModel):
    def __init__(self, shop: Workshop, model: HybridDecoder, layers: range) -> None:
        super().__init__(shop, model, layers)
        angles = angle_table(shop, model.rotary)
        self._blocks = [Block(shop, model, layer, angles) for layer in layers]
        if self.is_last:
            final = Mixer(shop, model, "final")
            self._final = lambda streams: final(streams)[0]
        if self.is_last and model.drafts:
            self.draft = DraftLayer(shop, model, self, angles)


class DraftLayer:
    def __init__(self, shop: Workshop, model: HybridDecoder, target: Model, angles: Tensor) -> None:
        self._embedding = target.embedding
        self._embedding_norm, self._hidden_norm = (
            Heads(shop, 1, size, f"draft.{part}_norm", Norm(size, model.norm_epsilon, offset=1))
            for part, size in (
                ("embedding", model.hidden_size),
                ("hidden", model.streams * model.hidden_size),
            )
        )
        self._from_embedding = Linear(shop, "draft.embedding")
        self._from_hidden = Linear(shop, "draft.hidden", max_rows=model.streams * shop.max_tokens)
        self._block = Block(shop, model, model.layers, angles)
        self._final = Mixer(shop, model, "draft.final")

    def __call__(self, hidden: Tensor, following: Tensor, context: Context) -> Features:
        embedded = self._from_embedding(self._embedding_norm(self._embedding(following))[:, 0])
        streams = self._from_hidden(self._hidden_norm(hidden.flatten(1)).view(-1, hidden.shape[-1])).view_as(
            hidden
        )
        streams = self._block(streams + embedded[:, None], context)
        return Features(self._final(streams)[0], streams)
