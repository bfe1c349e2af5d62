# SPDX-License-Identifier: Apache-2.0
"""The lightning indexer of the DeepSeek-V3.2 report, which every sparse attention here uses.

    score[token, entry] = sum over heads of weight[token, head] * ReLU(q[token, head] . k[entry])
    topk_indices[token] = the slots of its best entries

Each mixer makes q, k and the weights in its own way. The scores' positive constant factors are left out,
since they change no choice.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hostler_api.models.components.base import IndexerSpec
from hostler_api.sizing import tokens_scored_at_once
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.dcp import DistributedTopK, LocalPlaces
from hostler_engine.layers.embedding import RowLookup
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.gathered_cache import GatheredPrefills, PageGather, gathered_prefills
from hostler_kernels.formats.cache_layout import kv_plane_bytes
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.ops.attention.indexer.op import INDEX_SCORES, INDEX_TOPK
from hostler_kernels.ops.attention.indexer.reference import ScoringProblem, TopKProblem
from hostler_kernels.ops.cache_write.op import CACHE_WRITE
from hostler_kernels.ops.cache_write.reference import CacheWriteProblem
from hostler_kernels.ops.stages.reference import EmbedProblem
from hostler_kernels.runtime.rounding import ceil_div

# From the scores, a block table, and each token's request and visible entries, it fills in the chosen slots.
TopK = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Indexer:
    def __init__(self, ctx: BuildContext, spec: IndexerSpec, prefix: str) -> None:
        self._ctx = ctx
        self._region = f"{prefix}index"
        self._num_chosen = spec.topk
        self._places = LocalPlaces(ctx, ratio=spec.compress_ratio)
        self._dcp_group = ctx.dcp_group
        local_length = ceil_div(ctx.max_length, ctx.dcp_group.world_size)
        self._max_entries = max(1, local_length // spec.compress_ratio)
        self._tile_tokens = min(ctx.max_tokens, tokens_scored_at_once(self._max_entries))

        page_size = ctx.block_size // spec.compress_ratio
        key_format = KV_FORMATS.get(spec.key_dtype(ctx.kv_dtype))
        self.write_problem = CacheWriteProblem(
            ctx.device,
            ctx.dtype,
            vectors=(1,),
            head_dim=spec.head_dim,
            block_size=page_size,
            format=key_format,
        )
        scoring = ScoringProblem(
            ctx.device,
            ctx.dtype,
            heads=spec.num_heads,
            head_dim=spec.head_dim,
            page_size=page_size,
            format=key_format,
        )
        self._cache_write = ctx.library.bind(CACHE_WRITE, self.write_problem, ctx.max_tokens)
        self._score = ctx.library.bind(INDEX_SCORES, scoring, self._tile_tokens)
        topk = TopKProblem(ctx.device, ctx.dtype, top_k=spec.topk, page_size=page_size)
        self._plain_topk = ctx.library.bind(INDEX_TOPK, topk, self._tile_tokens)
        self._topk: TopK = self._plain_topk
        if ctx.dcp_group.world_size > 1:
            self._topk = DistributedTopK(
                ctx, topk=spec.topk, max_entries=self._max_entries, max_tokens=self._tile_tokens
            )
        if ctx.cache_gather:
            plain = [spec.head_dim * ctx.dtype.itemsize]
            self._gather = PageGather(
                ctx, kv_plane_bytes(key_format.name, spec.head_dim) if key_format else plain
            )
            rows = EmbedProblem(ctx.device, ctx.dtype, spec.num_heads * spec.head_dim, with_zeros=False)
            self._take_queries = RowLookup(ctx, rows)
            self._take_weights = RowLookup(ctx, replace(rows, width=spec.num_heads))

    def cache(self, batch: ForwardBatch) -> Tensor:
        """[blocks, 1, page size, key width]"""
        return batch.caches[self._region]

    def write_keys(self, k: Tensor, slots: Tensor, batch: ForwardBatch) -> None:
        """Caches [tokens, 1, head_dim] at this rank's slots. A slot of -1 writes nothing."""
        self._cache_write(k, self.cache(batch), slots)

    def __call__(self, q: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        """[tokens, heads, head_dim] and [tokens, heads] -> [tokens, topk]: slots in order, and then -1."""
        prefills = gathered_prefills(self._ctx, batch)
        if prefills is None:
            return self._choose_from_own(q, weights, batch)
        chosen = self._choose_from_gathered(q, weights, batch, prefills)
        if first := prefills.first_token:
            return torch.cat([self._choose_from_own(q[:first], weights[:first], batch), chosen])
        return chosen

    def _choose_from_own(self, q: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        """Scores the entries that this rank holds, for the step's first `len(q)` tokens."""
        # The scores of all tokens at once could take gigabytes, so tiles of tokens reuse one buffer.
        buffer = q.new_empty(min(len(q), self._tile_tokens), self._max_entries, dtype=torch.float32)
        per_token = (q, weights, batch.request_indices[: len(q)], self._places.lengths(batch)[: len(q)])
        return self._choose(self._topk, buffer, self.cache(batch), batch.inputs.block_table, per_token)

    def _choose_from_gathered(
        self, q: Tensor, weights: Tensor, batch: ForwardBatch, prefills: GatheredPrefills
    ) -> Tensor:
        """Each rank scores all entries for its share of the tokens, so the work stays the same."""
        gathered_keys = self._gather.start(self.cache(batch), prefills.blocks)
        own, requests, lengths = prefills.own_tokens
        own_q = self._take_queries(own, q.flatten(1))[1].view(-1, *q.shape[1:])
        per_token = (own_q, self._take_weights(own, weights)[1], requests, lengths)
        key_cache = gathered_keys()

        # The buffer has one size at any length, so that the warm-up measures it.
        width = prefills.max_length
        longest = self._dcp_group.world_size * (self._max_entries + self._ctx.block_size)
        memory = q.new_empty(max(self._tile_tokens * self._max_entries, 16 * longest), dtype=torch.float32)
        rows = min(self._tile_tokens, len(memory) // width // 16 * 16)
        buffer = memory[: rows * width].view(rows, width)
        return prefills.join(
            self._choose(self._plain_topk, buffer, key_cache, prefills.block_table, per_token)
        )

    def _choose(
        self, topk: TopK, buffer: Tensor, key_cache: Tensor, block_table: Tensor, per_token: Sequence[Tensor]
    ) -> Tensor:
        """`per_token` has the queries, weights, requests and visible entries. `buffer` holds a tile."""
        topk_indices = block_table.new_empty(len(per_token[0]), self._num_chosen)
        tiles = (tensor.split(len(buffer)) for tensor in (*per_token, topk_indices))
        for q, weights, requests, visible, out in zip(*tiles, strict=True):
            scores = buffer[: len(q)]
            self._score(q, weights, scores, key_cache, block_table, requests, visible)
            topk(scores, block_table, requests, visible, out)
        return topk_indices
