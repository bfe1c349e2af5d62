# SPDX-License-Identifier: Apache-2.0
"""One layer of any model, and the tables from each kind of spec to the layer that computes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from hostler_api.models.components.base import FeedForwardSpec, MixerSpec
from hostler_api.models.components.compressed_attention import CompressedAttentionSpec
from hostler_api.models.components.delta_net import GatedDeltaNetSpec, KDASpec
from hostler_api.models.components.gqa import GQASpec
from hostler_api.models.components.mla import MLASpec, SparseMLASpec
from hostler_api.models.components.mlp import MLPSpec
from hostler_api.models.components.moe import MoESpec
from hostler_api.models.components.parallel_moe import ParallelMoESpec
from hostler_api.models.components.pooled_mla import PooledMLASpec
from hostler_api.models.components.qsa import QSASpec
from hostler_api.models.components.residual import GatedHCSpec, MHCSpec, PreNormSpec, ResidualSpec
from hostler_api.models.components.sandwich_norm import SandwichNormSpec
from hostler_api.models.spec import ModelSpec
from hostler_engine.distributed.collectives import PartialSums
from hostler_engine.layers.attention import GQA
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.compressed_attention import CompressedAttention
from hostler_engine.layers.delta_net import KDA, GatedDeltaNet
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.gathered_cache import for_decodes
from hostler_engine.layers.hyper_connections import GatedHCStream, MHCStream
from hostler_engine.layers.interfaces import FeedForward, Mixer, Residual, ResidualStream
from hostler_engine.layers.mla import DenseMLA, SparseMLA
from hostler_engine.layers.mlp import MLP
from hostler_engine.layers.moe import MoE
from hostler_engine.layers.ngram_embedding import NGramEmbedding
from hostler_engine.layers.parallel_moe import ParallelMoE
from hostler_engine.layers.pooled_mla import PooledMLA
from hostler_engine.layers.qsa import QSA
from hostler_engine.layers.residual import PreNormStream
from hostler_engine.layers.sandwich_norm import SandwichNormStream

MIXERS: dict[type[MixerSpec], Callable[[BuildContext, Any, str], Mixer]] = {
    GQASpec: GQA,
    MLASpec: DenseMLA,
    SparseMLASpec: SparseMLA,
    CompressedAttentionSpec: CompressedAttention,
    QSASpec: QSA,
    GatedDeltaNetSpec: GatedDeltaNet,
    KDASpec: KDA,
    PooledMLASpec: PooledMLA,
}
FEED_FORWARDS: dict[type[FeedForwardSpec], Callable[[BuildContext, Any, str], FeedForward]] = {
    MLPSpec: MLP,
    MoESpec: MoE,
    ParallelMoESpec: ParallelMoE,
}
RESIDUAL_STREAMS: dict[type[ResidualSpec], Callable[[BuildContext, Any, int], ResidualStream]] = {
    PreNormSpec: PreNormStream,
    SandwichNormSpec: SandwichNormStream,
    MHCSpec: MHCStream,
    GatedHCSpec: GatedHCStream,
}


class HiddenStates(NamedTuple):
    """All that passes from one layer to the next, and so between pipeline stages."""

    residual: Residual
    topk_indices: Tensor | None = None  # [tokens, topk], if the next layer reuses an indexer's choice.

    def tensors(self) -> list[Tensor]:
        return [*self.residual] if self.topk_indices is None else [*self.residual, self.topk_indices]


def residual_stream(ctx: BuildContext, spec: ResidualSpec, hidden_size: int) -> ResidualStream:
    return RESIDUAL_STREAMS[type(spec)](ctx, spec, hidden_size)


class DecoderLayer:
    """The layer of that number in `model.active_layers`."""

    def __init__(self, ctx: BuildContext, model: ModelSpec, number: int) -> None:
        spec = model.active_layers[number]
        prefix = f"{number}."
        stream = residual_stream(ctx, spec.residual, model.hidden_size)
        self._stream = stream
        self._drops_tokens = stream.can_drop_tokens and number == model.num_layers - 1
        self._passes_topk = model.topk_after(number) > 0
        self._ctx = ctx
        self._is_draft = number == model.num_layers

        self._ngram_embedding: NGramEmbedding | None = None
        if spec.ngram_embedding:
            self._ngram_embedding = NGramEmbedding(ctx, spec.ngram_embedding, prefix, model.hidden_size)
        if stream.takes_partial_sums:  # the stream keeps the real group
            whole = ctx.tp_group
            ctx = replace(ctx, tp_group=PartialSums(whole.rank, whole.world_size, whole=whole))
        build_mixer = MIXERS[type(spec.mixer)]
        ctx.fp8_readers.clear()
        if stream.registers_mixer_first:
            self._mixer = build_mixer(ctx, spec.mixer, prefix)
        if number == 0 or self._is_draft:
            self._mixer_connection = stream.connection(f"{prefix}attention", follows_embedding=number == 0)
        else:
            self._mixer_connection = stream.connection_after_sublayer(f"{prefix}attention")
        if not stream.registers_mixer_first:
            self._mixer = build_mixer(ctx, spec.mixer, prefix)
        stream.feed(self._mixer_connection, ctx.fp8_readers)
        self._enter_mixer = stream.entry(self._mixer_connection, self._mixer)
        ctx.fp8_readers.clear()
        self._ffn_connection = stream.connection_after_sublayer(f"{prefix}feed_forward")
        if ctx.cache_gather:
            self._ffn_connection_after_sum = stream.connection(f"{prefix}feed_forward")
        self._ffn = FEED_FORWARDS[type(spec.ffn)](ctx, spec.ffn, prefix)
        stream.feed(self._ffn_connection, ctx.fp8_readers)
        self._enter_ffn = stream.entry(self._ffn_connection, self._ffn)

    def __call__(self, hidden: HiddenStates, batch: ForwardBatch) -> HiddenStates:
        residual = hidden.residual
        if self._ngram_embedding:
            residual = (self._ngram_embedding(self._stream.settled(residual)[0], batch),)

        x, saved = self._enter_mixer(residual)
        x, topk_indices, is_summed = self._mixer(x, batch, hidden.topk_indices)
        residual = self._mixer_connection.post(saved, x)
        if self._is_draft and self._passes_topk and topk_indices is not None:
            topk_indices = for_decodes(self._ctx, batch, topk_indices)

        if self._drops_tokens and batch.logits_indices is not None:
            # The other tokens have left their keys and values in the cache, and nothing else needs them.
            residual = tuple(tensor.index_select(0, batch.logits_indices) for tensor in residual)

        connection = self._ffn_connection_after_sum if is_summed else self._ffn_connection
        x, saved = connection.pre(residual) if is_summed else self._enter_ffn(residual)
        del residual  # A hyper-connection has made new streams, and the old ones are as large.
        x = self._ffn(x, batch)
        residual = connection.post(saved, x)
        return HiddenStates(residual, topk_indices if self._passes_topk else None)
