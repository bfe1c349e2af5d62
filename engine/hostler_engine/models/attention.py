# SPDX-License-Identifier: Apache-2.0
"""Grouped-query attention with rotary positions, over the paged cache."""

import torch
from torch import Tensor

from hostler_api.models import Decoder
from hostler_api.models.rotary import Rotary
from hostler_engine.models.layers import Linear
from hostler_engine.models.workshop import Workshop
from hostler_kernels.attention import DECODE_ATTENTION, PREFILL_ATTENTION
from hostler_kernels.attention.problem import AttentionProblem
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
        self._angles = angles

        ranks, window = shop.parallel.ranks, model.windows[layer]
        shape = (model.heads // ranks, model.kv_heads // ranks, model.head_dim, shop.block_size)
        rotary = RotaryProblem(shop.device, shop.dtype, *shape, model.norm_epsilon if model.qk_norm else None)
        window = window if window and window < shop.max_length else None
        problem = AttentionProblem(
            shop.device, shop.dtype, *shape, model.attention_scale, window, shop.max_chunks
        )
        self._rotate = shop.library.bind(ROTARY, rotary, shop.max_tokens)
        self._decode = shop.library.bind(DECODE_ATTENTION, problem, shop.max_chunks)
        self._prefill = shop.library.bind(PREFILL_ATTENTION, problem, shop.max_tokens)

    def __call__(self, rows: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        norms = (norm and norm.value for norm in self._norms)
        queries = self._rotate(self._qkv(rows), cache, batch.positions, batch.slots, self._angles, *norms)
        mixed = torch.empty_like(queries)
        if batch.singles:
            self._decode(queries[: batch.singles], mixed[: batch.singles], cache, batch)
        if batch.singles < rows.shape[0]:
            self._prefill(queries, mixed, cache, batch)
        return self._output(mixed.flatten(1))
