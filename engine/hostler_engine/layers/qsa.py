# SPDX-License-Identifier: Apache-2.0
"""Qwen sparse attention (QSA): block-sparse GQA, as in Qwen3.8-Flash-Next.

q, gate, k, v, index_q, index_k = in_proj(x)
groups = the indexer's top-k groups of tokens, each keyed by the mean of its index_k
out    = o_proj(sigmoid(gate) * softmax(q K' / sqrt(head_dim)) V)   # over those groups and the open one
"""

import torch
from torch import Tensor

from hostler_api.models.components.qsa import QSASpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.indexer import Indexer
from hostler_engine.layers.interfaces import MixerOutput
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.rope import RotaryEmbedding
from hostler_engine.layers.state_ring import Compressor
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.ops.attention.block_sparse.op import BLOCK_SPARSE_ATTENTION
from hostler_kernels.ops.attention.block_sparse.reference import BlockSparseProblem
from hostler_kernels.ops.cache_write.op import CACHE_WRITE
from hostler_kernels.ops.cache_write.reference import CacheWriteProblem
from hostler_kernels.ops.norm_rope.reference import Norm
from hostler_kernels.runtime.side_stream import with_side_stream


class QSA:
    def __init__(self, ctx: BuildContext, spec: QSASpec, prefix: str) -> None:
        indexer = spec.indexer
        rope = RotaryEmbedding(ctx, spec.rope, interleaved=False)

        def norm_rope(name: str, num_heads: int, head_dim: int) -> NormRope:
            norm = Norm(head_dim, spec.norm_eps, offset=1)
            weight = f"{prefix}{name}_norm"
            return NormRope(ctx, num_heads=num_heads, head_dim=head_dim, norm=norm, weight=weight, rope=rope)

        self._head_dim = spec.head_dim
        self._region = f"{prefix}kv"
        self._device = ctx.device
        self._in_proj = Linear(ctx, f"{prefix}q", f"{prefix}k", f"{prefix}v", f"{prefix}index_qk")
        self._in_sizes = [
            2 * spec.num_heads * spec.head_dim,
            spec.num_kv_heads * spec.head_dim,
            spec.num_kv_heads * spec.head_dim,
            indexer.num_heads * indexer.head_dim,
            indexer.head_dim,
        ]
        self._q_norm_rope = norm_rope("q", spec.num_heads, spec.head_dim)
        self._k_norm_rope = norm_rope("k", spec.num_kv_heads, spec.head_dim)
        self._index_q_norm_rope = norm_rope("index_q", indexer.num_heads, indexer.head_dim)
        self._index_compressor = Compressor(
            ctx,
            region=f"{prefix}index_group",
            head_dim=indexer.head_dim,
            ratio=indexer.compress_ratio,
            norm_rope=norm_rope("index_k", 1, indexer.head_dim),
        )
        self._indexer = Indexer(ctx, indexer, prefix)
        self._equal_weights = torch.ones(indexer.num_heads, dtype=ctx.dtype, device=ctx.device.torch_device)

        kv_format = KV_FORMATS.get(ctx.kv_dtype)
        write = CacheWriteProblem(
            ctx.device,
            ctx.dtype,
            vectors=(spec.num_kv_heads,),
            head_dim=spec.head_dim,
            block_size=ctx.block_size,
            format=kv_format,
        )
        attention = BlockSparseProblem(
            ctx.device,
            ctx.dtype,
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            block_size=ctx.block_size,
            ratio=indexer.compress_ratio,
            top_k=indexer.topk,
            format=kv_format,
        )
        self._cache_write = ctx.library.bind(CACHE_WRITE, write, ctx.max_tokens)
        self._attention = ctx.library.bind(BLOCK_SPARSE_ATTENTION, attention, ctx.max_tokens)
        self._output_gate = NormRope(ctx, num_heads=spec.num_heads, head_dim=spec.head_dim, gated=True)
        self._o_proj = Linear(ctx, f"{prefix}o")

    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        kv_cache = batch.caches[self._region]  # [blocks, 2, kv_heads, block_size, head_dim]
        q_and_gate, k, v, index_q, index_k = self._in_proj(x).split(self._in_sizes, 1)
        q, gate = q_and_gate.unflatten(1, (-1, 2, self._head_dim)).unbind(2)

        def cache_and_rotate() -> Tensor:
            rotated_k = self._k_norm_rope(k, batch.positions)
            self._cache_write(rotated_k, kv_cache[:, 0], batch.slots)
            self._cache_write(v.view_as(rotated_k), kv_cache[:, 1], batch.slots)
            return self._q_norm_rope(q, batch.positions)

        groups, rotated_q = with_side_stream(
            self._device, lambda: self._select_groups(index_q, index_k, batch), cache_and_rotate
        )
        prompts = batch.inputs.plan[batch.inputs.num_decodes :]
        num_decoding = batch.inputs.num_decodes + batch.num_drafts
        out = self._attention(
            rotated_q, kv_cache, groups, batch.slots, batch.context_lengths, prompts, num_decoding
        )
        return MixerOutput(self._o_proj(self._output_gate(out, gates=gate).flatten(1)))

    def _select_groups(self, index_q: Tensor, index_k: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns [tokens, topk]: the slots of the groups that each token attends to."""
        group_keys, slots = self._index_compressor(index_k, batch)
        self._indexer.write_keys(group_keys, slots, batch)
        q = self._index_q_norm_rope(index_q, batch.positions)
        return self._indexer(q, self._equal_weights.expand(len(q), -1), batch)
