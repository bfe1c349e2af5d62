# SPDX-License-Identifier: Apache-2.0
"""Keeps a small key for each cache entry, and chooses the entries that each token attends to."""

from collections.abc import Callable

import torch
from torch import Tensor

from hostler_api.models.decoder import Indexer
from hostler_api.sizing import scored_at_once
from hostler_engine.models.context import Context
from hostler_engine.models.interleaving import GlobalChoice, own_lengths, own_slots
from hostler_engine.models.workshop import Workshop
from hostler_kernels.cache_write import CACHE_WRITE, CacheWriteProblem
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.indexer import INDEX_CHOICE, INDEX_SCORES, ChoiceProblem, ScoringProblem


class Chooser:
    def __init__(self, shop: Workshop, indexer: Indexer, layer: int) -> None:
        self._region, self._ratio = f"{layer}.index", indexer.ratio
        self._peers = shop.cache_peers
        self._longest = max(1, -(-shop.max_length // self._peers.ranks) // indexer.ratio)
        self._at_once = min(shop.max_tokens, scored_at_once(self._longest))
        entries, format = shop.block_size // indexer.ratio, KV_FORMATS.get(indexer.dtype(shop.kv_dtype))
        writing = CacheWriteProblem(shop.device, shop.dtype, (1,), indexer.head_dim, entries, format)
        scoring = ScoringProblem(shop.device, shop.dtype, indexer.heads, indexer.head_dim, entries, format)
        self._write = shop.library.bind(CACHE_WRITE, writing, shop.max_tokens)
        self._score = shop.library.bind(INDEX_SCORES, scoring, self._at_once)
        choosing = ChoiceProblem(shop.device, shop.dtype, indexer.top_k, entries)
        self._choose: Callable[..., Tensor] = (
            GlobalChoice(shop, indexer.top_k, self._longest, self._at_once)
            if self._peers.ranks > 1
            else shop.library.bind(INDEX_CHOICE, choosing, self._at_once)
        )

    def keep(self, keys: Tensor, slots: Tensor, context: Context) -> None:
        self._write(keys, context.caches[self._region], own_slots(slots, self._peers, context))

    def __call__(self, queries: Tensor, weights: Tensor, context: Context) -> Tensor:
        lengths, table = own_lengths(context.lengths, self._peers, context), context.batch.page_table
        visible = context.once("visible", lambda: lengths // self._ratio) if self._ratio > 1 else lengths
        scores = queries.new_empty(min(len(queries), self._at_once), self._longest, dtype=torch.float32)
        chosen = []
        for own, weight, *tokens in zip(
            *(each.split(self._at_once) for each in (queries, weights, context.rows, visible)), strict=True
        ):
            self._score(own, weight, scores[: len(own)], context.caches[self._region], table, *tokens)
            chosen.append(self._choose(scores[: len(own)], table, *tokens))
        return torch.cat(chosen) if chosen[1:] else chosen[0]
