# SPDX-License-Identifier: Apache-2.0
"""MLA's products with each head's part of `kv_up`: W_UK before attention, and W_UV after it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hostler_api.models.components.mla import MLASpec, SparseMLASpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.dcp import DistributedAttention
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.rope import RotaryEmbedding
from hostler_kernels.ops.attention.mla.reference import MLAOutput
from hostler_kernels.ops.mla_stages.op import ABSORB, HEAD_VALUES
from hostler_kernels.ops.mla_stages.reference import AbsorbProblem, HeadsProblem, absorb_rotated, head_values


class AbsorbedHeads:
    def __init__(self, ctx: BuildContext, spec: MLASpec, prefix: str, rope: RotaryEmbedding | None) -> None:
        self._num_heads = spec.num_heads
        self._kv_up = ctx.parameters.register(f"{prefix}kv_up")
        self._rope: NormRope | None = None
        if rope:
            self._rope = NormRope(ctx, num_heads=spec.num_heads, head_dim=spec.qk_head_dim, rope=rope)
        by_head = ctx.dcp_group.world_size > 1 and isinstance(spec, SparseMLASpec)
        self._across_ranks = DistributedAttention(
            ctx, num_heads=spec.num_heads, head_dim=spec.kv_lora_rank, by_head=by_head
        )

        sizes = (spec.num_heads, spec.qk_nope_head_dim, spec.kv_lora_rank, spec.v_head_dim)
        layout = rope.layout if rope else None
        absorb = AbsorbProblem(ctx.device, ctx.dtype, *sizes, spec.qk_rope_head_dim, layout, by_head)
        self._absorb = ctx.library.bind(ABSORB, absorb, ctx.max_tokens)
        if ctx.cache_gather:
            self._absorb_unsent = ctx.library.bind(ABSORB, replace(absorb, by_head=False), ctx.max_tokens)
        self._values = ctx.library.bind(
            HEAD_VALUES, HeadsProblem(ctx.device, ctx.dtype, *sizes), ctx.max_tokens
        )

    @property
    def _matrices(self) -> Tensor:
        """[heads, nope_dim + v_head_dim, kv_lora_rank]"""
        return torch.unflatten(self._kv_up.value, 0, (self._num_heads, -1))

    def absorb(self, q: Tensor, batch: ForwardBatch) -> Tensor:
        """[tokens, heads, nope_dim + rope_dim] -> [tokens, heads, kv_lora_rank + rope_dim], with RoPE."""
        absorb = self._absorb_unsent if batch.inputs.gathered_blocks else self._absorb
        if absorb.has_route(len(q)):
            cos_sin_cache = self._rope.cos_sin_cache if self._rope else None
            return absorb(q, self._matrices, batch.positions, cos_sin_cache)
        rotated = self._rope(q, batch.positions) if self._rope else q
        return absorb_rotated(absorb.problem, rotated, self._matrices)

    def attend(self, q: Tensor, attend_locally: Callable[[Tensor], MLAOutput]) -> Tensor:
        """Attends over every rank's entries with absorbed queries. Returns [tokens, heads, v_head_dim]."""
        return self.values(self._across_ranks(q, attend_locally))

    def values(self, latent: Tensor) -> Tensor:
        """[tokens, heads, kv_lora_rank] -> [tokens, heads, v_head_dim]"""
        if self._values.has_route(len(latent)):
            return self._values(latent, self._matrices)
        return head_values(self._values.problem, latent, self._matrices)
