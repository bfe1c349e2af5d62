# SPDX-License-Identifier: Apache-2.0
"""Adds to each stream an embedding of the token's last few, as far as the stream asks for it."""

from torch import Tensor

from hostler_api.models.ngrams import NGrams
from hostler_api.models.qwen4 import HybridDecoder
from hostler_engine.models.context import Context
from hostler_engine.models.layers import Embedding, Heads, Linear
from hostler_engine.models.recent import Convolution
from hostler_engine.models.workshop import Workshop
from hostler_kernels.host_table import HOST_TABLE, TableProblem
from hostler_kernels.ngram_ids import NGRAM_IDS, NGramProblem
from hostler_kernels.norm_rotate import Norm


class NGramEmbedding:
    def __init__(self, shop: Workshop, model: HybridDecoder, ngrams: NGrams) -> None:
        name, hidden = f"{ngrams.layer}.ngram", model.hidden_size
        self._hashing = [
            shop.parameters.claim(f"{name}_{part}") for part in ("multipliers", "head_rows", "head_starts")
        ]
        hashing = NGramProblem(shop.device, shop.dtype, ngrams.size, len(ngrams.head_rows), ngrams.end_token)
        self._hash = shop.library.bind(NGRAM_IDS, hashing, shop.max_tokens)
        self._scale = shop.parameters.claim(f"{name}_scale") if ngrams.in_fp8 else None
        read = shop.library.bind(
            HOST_TABLE, TableProblem(shop.device, shop.dtype, ngrams.head_dim, ngrams.in_fp8), shop.max_tokens
        )
        self._table = Embedding(shop, *shop.parameters.named(f"{name}_table."), read=read)
        self._keys_and_value = Linear(shop, f"{name}_key", f"{name}_value")
        norm = Norm(hidden, model.norm_epsilon, offset=1, by_head=True)
        self._key_norm, self._query_norm, self._value_norm = (
            Heads(shop, model.streams, hidden, f"{name}_{part}_norm", norm)
            for part in ("key", "query", "conv")
        )
        self._convolve = Convolution(shop, f"{name}_convolution", name, dilation=ngrams.size)

    def __call__(self, streams: Tensor, context: Context) -> Tensor:
        hidden, batch, tables = streams.shape[-1], context.batch, (each.value for each in self._hashing)
        found = self._table(self._hash(batch.tokens, context.rows, batch.positions, context.history, *tables))
        projected = self._keys_and_value((found.mul_(self._scale.value) if self._scale else found).flatten(1))
        keys, value = self._key_norm(projected[:, :-hidden]), projected[:, None, -hidden:]
        scores = (keys.float() * self._query_norm(streams)).sum(-1, keepdim=True) * hidden**-0.5
        values: Tensor = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid().to(
            value.dtype
        ) * value
        return (
            streams + values + self._convolve(self._value_norm(values).flatten(1), context).view_as(streams)
        )
