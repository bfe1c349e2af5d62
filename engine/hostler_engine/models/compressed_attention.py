# SPDX-License-Identifier: Apache-2.0
"""DeepSeek's attention: one softmax over a window of recent tokens, compressed groups of all, and a sink."""

import torch
from torch import Tensor

from hostler_api.models.deepseek_v4 import CompressedDecoder
from hostler_engine.models.context import Context
from hostler_engine.models.indexer import Chooser
from hostler_engine.models.layers import Heads, Linear
from hostler_engine.models.recent import Compressor, Ring
from hostler_engine.models.workshop import Workshop
from hostler_kernels.formats.records import Record
from hostler_kernels.indexer import INDEX_CHOICE, ChoiceProblem
from hostler_kernels.latent import LATENT_ATTENTION, RECORD_WRITE, LatentProblem, RecordProblem, Window
from hostler_kernels.norm_rotate import Norm, Turn


def _turning(
    shop: Workshop,
    count: int,
    size: int,
    angles: Tensor,
    weight: str | None = None,
    norm: Norm | None = None,
    *,
    backward: bool = False,
) -> Heads:
    turned = angles.shape[1]
    return Heads(shop, count, size, weight, norm, Turn(size - turned, turned, True, backward), angles)


class _GatedCompressor:
    def __init__(
        self, shop: Workshop, model: CompressedDecoder, name: str, size: int, ratio: int, angles: Tensor
    ) -> None:
        self._inputs = Linear(shop, f"{name}_values", f"{name}_gates")
        finish = _turning(shop, 1, size, angles, f"{name}_norm", Norm(size, model.norm_epsilon))
        self._compress = Compressor(shop, f"{name}_group", size, ratio, finish, f"{name}_places")

    def __call__(self, rows: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return self._compress(self._inputs(rows), context)


class _BestEntries:
    def __init__(self, shop: Workshop, model: CompressedDecoder, layer: int, angles: Tensor) -> None:
        indexer = model.indexer
        self.count = indexer.top_k
        self._keys = _GatedCompressor(shop, model, f"{layer}.index", indexer.head_dim, indexer.ratio, angles)
        self._queries, self._weights = (
            Linear(shop, f"{layer}.index_q"),
            Linear(shop, f"{layer}.index_weights"),
        )
        self._turn = _turning(shop, indexer.heads, indexer.head_dim, angles)
        self._choose = Chooser(shop, indexer, layer)

    def __call__(self, rows: Tensor, query_latent: Tensor, context: Context) -> Tensor:
        self._choose.keep(*self._keys(rows, context), context)
        return self._choose(
            self._turn(self._queries(query_latent), context.batch.positions), self._weights(rows), context
        )


class _AllEntries:
    """A choice that has room for every entry. The layers of one ratio share it."""

    def __init__(self, shop: Workshop, ratio: int) -> None:
        self._ratio, self.count = ratio, max(1, shop.max_length // ratio)
        self._scores = torch.zeros(1, self.count, device=shop.device.place)
        problem = ChoiceProblem(shop.device, shop.dtype, self.count, shop.block_size // ratio)
        self._choose = shop.library.bind(INDEX_CHOICE, problem, shop.max_tokens)

    def __call__(self, rows: Tensor, query_latent: Tensor, context: Context) -> Tensor:
        def list_all() -> Tensor:
            visible = context.lengths // self._ratio
            slots: Tensor = self._choose(
                self._scores.expand(len(rows), -1), context.batch.page_table, context.rows, visible
            )
            return slots

        return context.once(("all entries", self._ratio), list_all)


class _Memory:
    """What a layer keeps beyond its window."""

    def __init__(
        self, shop: Workshop, model: CompressedDecoder, layer: int, record: Record, angles: Tensor
    ) -> None:
        ratio, self._region = model.ratios[layer], f"{layer}.compressed"
        self.entries = shop.block_size // ratio
        self.choose = (
            _BestEntries(shop, model, layer, angles)
            if layer in model.indexed_layers
            else _AllEntries(shop, ratio)
        )
        self._compress = _GatedCompressor(shop, model, self._region, model.head_dim, ratio, angles)
        self._write = shop.library.bind(
            RECORD_WRITE, RecordProblem(shop.device, shop.dtype, record, self.entries), shop.max_tokens
        )

    def __call__(self, rows: Tensor, query_latent: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        (entries, slots), cache = self._compress(rows, context), context.caches[self._region]
        self._write(entries[:, 0], cache, slots)
        return cache, self.choose(rows, query_latent, context)


class CompressedAttention:
    def __init__(self, shop: Workshop, model: CompressedDecoder, layer: int, angles: Tensor) -> None:
        heads, size, rank, epsilon = model.heads, model.head_dim, model.query_rank, model.norm_epsilon
        record = Record(
            size - model.rotary_dim, model.rotary_dim, None if shop.kv_dtype == "auto" else shop.kv_dtype
        )
        self._rank, self._down = rank, Linear(shop, f"{layer}.q_down", f"{layer}.kv_down")
        self._query_norm = Heads(shop, 1, rank, f"{layer}.q_norm", Norm(rank, epsilon))
        self._queries = Linear(shop, f"{layer}.q_up")
        self._turn_queries = _turning(shop, heads, size, angles, norm=Norm(size, epsilon, weighted=False))
        self._turn_keys = _turning(shop, 1, size, angles, f"{layer}.kv_norm", Norm(size, epsilon))
        self._turn_back = _turning(shop, heads, size, angles, backward=True)
        self._window, self._sinks = Ring(shop, f"{layer}.window"), shop.parameters.claim(f"{layer}.sinks")
        self._encode = shop.library.bind(
            RECORD_WRITE, RecordProblem(shop.device, shop.dtype, record, 1), shop.max_tokens
        )
        self._memory = _Memory(shop, model, layer, record, angles) if model.ratios[layer] else None
        entries, chosen = (self._memory.entries, self._memory.choose.count) if self._memory else (1, 0)
        problem = LatentProblem(
            shop.device,
            shop.dtype,
            record,
            entries,
            heads,
            chosen,
            model.attention_scale,
            model.window,
            self._window.length,
        )
        self._attend = shop.library.bind(LATENT_ATTENTION, problem, shop.max_tokens)
        self._groups = Linear(shop, *shop.parameters.named(f"{layer}.o_down."), apart=True)
        self._output = Linear(shop, f"{layer}.o")

    def __call__(self, rows: Tensor, context: Context) -> Tensor:
        positions, down, ring = context.batch.positions, self._down(rows), self._window.of(context)
        query_latent, new = (
            self._query_norm(down[:, : self._rank])[:, 0],
            ring.new_empty(len(rows), 1, self._window.width),
        )
        self._encode(self._turn_keys(down[:, self._rank :], positions)[:, 0], new, context.in_order)
        cache, slots = self._memory(rows, query_latent, context) if self._memory else (None, None)
        window = Window(new[:, 0], ring, context.places, self._sinks.value)
        mixed = self._attend(self._turn_queries(self._queries(query_latent), positions), cache, slots, window)
        self._window.remember(new[:, 0], context)
        return self._output(self._groups(self._turn_back(mixed, positions).flatten(1)))
