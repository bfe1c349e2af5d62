# SPDX-License-Identifier: Apache-2.0
"""GLM-5.3-Flash's attention: sparse MLA with no RoPE, whose indexer scores groups of tokens.

k, gates, weights = projections of x, with a LayerNorm on k
key[group]        = sum over its tokens of softmax(gates + gate_bias) * k     # For each channel.
slots             = the tokens of the top-k complete groups, and those of the incomplete one
"""

from collections.abc import Sequence

from torch import Tensor

from hostler_api.models.components.mla import SparseMLASpec
from hostler_api.models.components.pooled_mla import PooledMLASpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.indexer import Indexer
from hostler_engine.layers.latents import IndexKeys
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.mla import INDEX_NORM_EPS, SlotSelector, SparseMLA
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.state_ring import Compressor
from hostler_kernels.ops.attention.group_slots.op import GROUP_SLOTS
from hostler_kernels.ops.attention.group_slots.reference import GroupSlotsProblem
from hostler_kernels.ops.norm_rope.reference import Norm


class PooledMLA(SparseMLA):
    def _build_indexer(self, ctx: BuildContext, spec: SparseMLASpec, prefix: str) -> SlotSelector:
        assert isinstance(spec, PooledMLASpec)
        return _PooledIndexer(ctx, spec, prefix)


class _PooledIndexer:
    def __init__(self, ctx: BuildContext, mla: PooledMLASpec, prefix: str) -> None:
        spec = mla.indexer
        assert spec is not None
        self.projections: Sequence[Sequence[str]] = [
            [f"{prefix}index_k", f"{prefix}index_gates"],
            [f"{prefix}index_weights"],
        ]
        self.keys: IndexKeys | None = None
        self._q_proj = Linear(ctx, f"{prefix}index_q")
        # The gates follow the key, and pass through its norm unchanged.
        self._k_norm = NormRope(
            ctx,
            num_heads=1,
            head_dim=2 * spec.head_dim,
            norm=Norm(spec.head_dim, INDEX_NORM_EPS, centered=True),
            weight=f"{prefix}index_norm",
        )
        self._compressor = Compressor(
            ctx,
            region=f"{prefix}index_group",
            head_dim=spec.head_dim,
            ratio=spec.compress_ratio,
            gate_bias=f"{prefix}index_gate_bias",
        )
        self._indexer = Indexer(ctx, spec, prefix)
        problem = GroupSlotsProblem(
            ctx.device, ctx.dtype, top_k=spec.topk, ratio=spec.compress_ratio, has_tail=mla.attends_to_tail
        )
        self._group_slots = ctx.library.bind(GROUP_SLOTS, problem, ctx.max_tokens)

    def __call__(self, projected: Sequence[Tensor], c_q: Tensor, batch: ForwardBatch) -> Tensor:
        """Caches the keys of the groups that the step completes, and returns the slots to attend to."""
        k_and_gates, weights = projected
        group_keys, key_slots = self._compressor(self._k_norm(k_and_gates)[:, 0], batch)
        self._indexer.write_keys(group_keys, key_slots, batch)
        q = self._q_proj(c_q).unflatten(1, (weights.shape[1], -1))
        return self._group_slots(self._indexer(q, weights, batch), batch.slots)
