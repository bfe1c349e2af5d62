# SPDX-License-Identifier: Apache-2.0
"""Qwen's sparse attention: an indexer ranks groups of tokens by their mean key, and results are gated."""

from torch import Tensor

from hostler_api.models.qwen4 import HybridDecoder
from hostler_engine.models.context import Context
from hostler_engine.models.indexer import Chooser
from hostler_engine.models.layers import Heads, Linear
from hostler_engine.models.recent import Compressor
from hostler_engine.models.workshop import Workshop
from hostler_kernels.branches import side_by_side
from hostler_kernels.cache_write import CACHE_WRITE, CacheWriteProblem
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.grouped_attention import CHOSEN_GROUPS_ATTENTION, ChosenGroupsProblem
from hostler_kernels.norm_rotate import Norm, Turn


class GroupAttention:
    def __init__(self, shop: Workshop, model: HybridDecoder, layer: int, angles: Tensor) -> None:
        def heads_of(name: str, count: int, size: int) -> Heads:
            norm, turn = Norm(size, model.norm_epsilon, offset=1), Turn(0, angles.shape[1], adjacent=False)
            return Heads(shop, count, size, f"{layer}.{name}_norm", norm, turn, angles)

        heads, kv_heads = model.heads, model.kv_heads
        size, indexer, format = model.head_dim, model.indexer, KV_FORMATS.get(shop.kv_dtype)
        self._size, self._region, self._device = size, f"{layer}.kv", shop.device
        self._sizes = [
            2 * heads * size,
            kv_heads * size,
            kv_heads * size,
            indexer.heads * indexer.head_dim,
            indexer.head_dim,
        ]
        self._inputs = Linear(shop, *(f"{layer}.{part}" for part in ("q", "k", "v", "index_qk")))
        self._queries, self._keys = heads_of("q", heads, size), heads_of("k", kv_heads, size)
        self._index_queries = heads_of("index_q", indexer.heads, indexer.head_dim)
        finish = heads_of("index_k", 1, indexer.head_dim)
        self._compress = Compressor(shop, f"{layer}.index_group", indexer.head_dim, indexer.ratio, finish)
        self._choose = Chooser(shop, indexer, layer)
        writing = CacheWriteProblem(shop.device, shop.dtype, (kv_heads,), size, shop.block_size, format)
        self._write = shop.library.bind(CACHE_WRITE, writing, shop.max_tokens)
        problem = ChosenGroupsProblem(
            shop.device,
            shop.dtype,
            heads,
            kv_heads,
            size,
            shop.block_size,
            indexer.ratio,
            indexer.top_k,
            format,
        )
        self._attend = shop.library.bind(CHOSEN_GROUPS_ATTENTION, problem, shop.max_tokens)
        self._gate = Heads(shop, heads, size, gated=True)
        self._output = Linear(shop, f"{layer}.o")

    def __call__(self, rows: Tensor, context: Context) -> Tensor:
        batch, cache = context.batch, context.caches[self._region]
        gated, keys, values, index_queries, index_keys = self._inputs(rows).split(self._sizes, 1)
        queries, gates = gated.unflatten(1, (-1, 2, self._size)).unbind(2)

        def choose() -> Tensor:
            self._choose.keep(*self._compress(index_keys, context), context)
            turned = self._index_queries(index_queries, batch.positions)
            alike = context.once("index weights", lambda: turned.new_ones(turned.shape[:2]))
            return self._choose(turned, alike, context)

        def keep_and_turn() -> Tensor:
            turned = self._keys(keys, batch.positions)
            for side, entries in enumerate((turned, values.view_as(turned))):
                self._write(entries, cache[:, side], batch.slots)
            return self._queries(queries, batch.positions)

        groups, turned = side_by_side(self._device, choose, keep_and_turn)
        mixed = self._attend(turned, cache, groups, batch.slots, context.lengths)
        return self._output(self._gate(mixed, gates=gates).flatten(1))
