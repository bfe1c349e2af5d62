# SPDX-License-Identifier: Apache-2.0
"""Grouped-query attention with rotary positions, over the paged cache."""

import torch
from torch import Tensor

from hostler_api.models import Decoder
from hostler_api.models.rotary import Rotary
from hostler_api.sizing import GRAPHED_TOKENS
from hostler_engine.models.context import Context
from hostler_engine.models.layers import Linear
from hostler_engine.models.workshop import Workshop
from hostler_kernels.attention import DECODE_ATTENTION, PREFILL_ATTENTION
from hostler_kernels.attention.problem import AttentionProblem
from hostler_kernels.cache_write import CACHE_WRITE, CacheWriteProblem
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.kernel import Kernel
from hostler_kernels.rotary import ROTARY, RotaryProblem
from hostler_kernels.rows import Batch


def angle_table(shop: Workshop, rotary: Rotary) -> Tensor:
    positions = torch.arange(shop.max_length, dtype=torch.float32, device=shop.device.place)
    angles = positions.outer(positions.new_tensor(rotary.frequencies))
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * rotary.amplitude


class Attention:
    def __init__(self, shop: Workshop, model: Decoder, layer: int, angles: Tensor) -> None:
        self._qkv = Linear(shop, *(f"{layer}.{part}" for part in "qkv"))
        self._output = Linear(shop, f"{layer}.o")
        self._norms = [
            shop.parameters.claim(f"{layer}.{part}_norm") if model.qk_norm else None for part in "qk"
        ]
        self._angles, self._region = angles, f"{layer}.kv"

        window = model.windows[layer]
        shape = (model.heads, model.kv_heads, model.head_dim, shop.block_size)
        format, epsilon = KV_FORMATS.get(shop.kv_dtype), model.norm_epsilon if model.qk_norm else None
        window = window if window and window < shop.max_length else None
        problem = AttentionProblem(
            shop.device, shop.dtype, *shape, model.attention_scale, window, shop.max_chunks, format
        )
        # A quantized cache is written from a plain one, which has a page for each token of the step.
        rotary = RotaryProblem(shop.device, shop.dtype, *shape[:3], 1 if format else shop.block_size, epsilon)
        self._rotate = shop.library.bind(ROTARY, rotary, shop.max_tokens)
        self._staged_shape = (2, shape[1], 1, model.head_dim)
        self._write: Kernel[CacheWriteProblem] | None = None
        if format:
            writing = CacheWriteProblem(shop.device, shop.dtype, (2, shape[1]), *shape[2:], format)
            self._write = shop.library.bind(CACHE_WRITE, writing, shop.max_tokens)
            self._in_order = torch.arange(shop.max_tokens, dtype=torch.int32, device=shop.device.place)
        self._decode = shop.library.bind(DECODE_ATTENTION, problem, shop.max_decoding)
        self._prefill = shop.library.bind(PREFILL_ATTENTION, problem, shop.max_tokens)

    def __call__(self, rows: Tensor, context: Context) -> Tensor:
        batch, cache = context.drafts_as_chunks, context.caches[self._region]
        queries = self._rotate_and_cache(self._qkv(rows), batch, cache)
        # Nothing is written for a graph's spare tokens, and leftovers would send them to every expert.
        may_be_padded = batch.singles < len(rows) <= GRAPHED_TOKENS
        mixed = torch.zeros_like(queries) if may_be_padded else torch.empty_like(queries)
        if batch.singles:
            self._decode(queries[: batch.singles], mixed[: batch.singles], cache, batch)
        if batch.singles < rows.shape[0]:
            self._prefill(queries, mixed, cache, batch)
        return self._output(mixed.flatten(1))

    def _rotate_and_cache(self, qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        tables = self._angles, *(norm and norm.value for norm in self._norms)
        if self._write:
            staged = qkv.new_empty(len(qkv), *self._staged_shape)
            queries: Tensor = self._rotate(qkv, staged, batch.positions, self._in_order[: len(qkv)], *tables)
            self._write(staged[..., 0, :], cache, batch.slots)
        else:
            queries = self._rotate(qkv, cache, batch.positions, batch.slots, *tables)
        return queries
