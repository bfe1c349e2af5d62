# SPDX-License-Identifier: Apache-2.0
"""Multi-head latent attention (MLA; the DeepSeek-V2 report), and its sparse form over an indexer's choice.

A token's keys and values are one latent vector and one RoPE part, which all heads share:

    c_q            = RMSNorm(q_down(x)), or x itself     # [tokens, q_lora_rank]
    c_kv, k_rope   = kv_down(x), normed and rotated      # [tokens, kv_lora_rank], [tokens, rope_dim]: cached
    q_nope, q_rope = q_up(c_q), the second rotated       # [tokens, heads, nope_dim and rope_dim]

`kv_up` would expand c_kv into each head's key (W_UK) and value (W_UV). The absorbed form applies it to the
queries and the outputs instead, so the cache is read as it lies:

    q      = [q_nope W_UK, q_rope]                       # [tokens, heads, kv_lora_rank + rope_dim]
    k      = [c_kv, k_rope] of the attended tokens       # [tokens, keys, kv_lora_rank + rope_dim]
    latent = softmax(q k^T / sqrt(qk_head_dim)) c_kv     # [tokens, heads, kv_lora_rank]
    out    = o_proj(latent W_UV^T)                       # [tokens, hidden_size]

Dense MLA attends to the whole sequence through its block table. In sparse MLA each token has its own top-k
earlier tokens, so a decode is the same call as a prefill, with one token for each sequence. The choice is a
list of cache slots (block x block size + offset), and so attention needs no block table. A layer with no
indexer of its own reuses the choice of the layer before it.

Under DCP each rank holds only some of the entries. The ranks then exchange their queries and merge their
results (`dcp.py`), or a long prefill gathers the cache instead (`gathered_cache.py`).

`latents.py` has the norms and the cache write, and `absorbed_heads.py` the two products with `kv_up`.
`heads` are this TP rank's. The lines for `k` and `latent` are the kernel operators `DENSE_MLA` and
`SPARSE_MLA`, whose plain versions are in `hostler_kernels/ops/attention/mla/reference.py`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from hostler_api.cache_gather import slice_sizes
from hostler_api.kv_cache_settings import KVDType
from hostler_api.models.components.mla import MLASpec, SparseMLASpec
from hostler_engine.distributed.collectives import PartialSums
from hostler_engine.layers.absorbed_heads import AbsorbedHeads
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.dcp import LocalPlaces
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.gathered_cache import GatheredPrefills, PageGather, gathered_prefills
from hostler_engine.layers.indexer import Indexer
from hostler_engine.layers.interfaces import MixerOutput
from hostler_engine.layers.latents import IndexKeys, Latents, query_norm
from hostler_engine.layers.linear import JoinedLinears, Linear
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.rope import RotaryEmbedding
from hostler_kernels.formats.mla import MLAEntry
from hostler_kernels.ops.attention.mla.op import DENSE_MLA, SPARSE_MLA
from hostler_kernels.ops.attention.mla.reference import (
    DenseMLAProblem,
    MLAOutput,
    MLAProblem,
    MLAWriteProblem,
    PagedContext,
)
from hostler_kernels.ops.norm_rope.reference import Norm
from hostler_kernels.runtime.cuda.program import aligned_contiguous
from hostler_kernels.runtime.side_stream import with_side_stream

INDEX_NORM_EPS = 1e-6


def mla_entry(latent_dim: int, rope_dim: int, kv_dtype: KVDType) -> MLAEntry:
    return MLAEntry(latent_dim, rope_dim, None if kv_dtype == "auto" else kv_dtype)


class SlotSelector(Protocol):
    """A sparse layer's indexer, with all that makes its inputs."""

    projections: Sequence[Sequence[str]]  # its products of x, which join the down projection
    keys: IndexKeys | None  # if the first of those is a key, to be cached with the token's entry

    def __call__(self, projected: Sequence[Tensor], c_q: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns [tokens, topk]: the chosen cache slots, and then -1."""


class MLAProjections:
    """All of MLA but the attention itself: the queries, the cache entries and the output."""

    def __init__(
        self, ctx: BuildContext, spec: MLASpec, prefix: str, selector: SlotSelector | None = None
    ) -> None:
        def rope_from(offset: int) -> RotaryEmbedding | None:
            if spec.rope.is_nope:
                return None
            return RotaryEmbedding(ctx, spec.rope, offset=offset, interleaved=spec.rope_interleave)

        self._spec = spec
        self._region = f"{prefix}latent"
        self.places = LocalPlaces(ctx)
        self.entry = mla_entry(spec.kv_lora_rank, spec.qk_rope_head_dim, ctx.kv_dtype)

        down = [f"{prefix}q_down", f"{prefix}kv_down"] if spec.q_lora_rank else [f"{prefix}kv_down"]
        self._down_proj = JoinedLinears(ctx, down, *(selector.projections if selector else ()))
        rank = spec.q_lora_rank
        self._latents = Latents(
            ctx,
            query=query_norm(ctx, prefix, size=rank, eps=spec.norm_eps) if rank else None,
            entry=NormRope(
                ctx,
                num_heads=1,
                head_dim=self.entry.size,
                norm=Norm(spec.kv_lora_rank, spec.norm_eps),
                weight=f"{prefix}kv_norm",
                rope=rope_from(spec.kv_lora_rank),
            ),
            write=MLAWriteProblem(ctx.device, ctx.dtype, entry=self.entry, page_size=ctx.block_size),
            keys=selector.keys if selector else None,
        )
        self._q_up_proj = Linear(ctx, f"{prefix}q_up")
        self.heads = AbsorbedHeads(ctx, spec, prefix, rope_from(spec.qk_nope_head_dim))
        self.o_proj = Linear(ctx, f"{prefix}o")
        if ctx.cache_gather:
            self._gather = PageGather(
                ctx, [self.entry.width * (1 if self.entry.format else ctx.dtype.itemsize)]
            )

    def cache(self, batch: ForwardBatch) -> Tensor:
        """[blocks, page size, entry width]"""
        return batch.caches[self._region]

    def latents(self, x: Tensor, batch: ForwardBatch) -> tuple[Tensor, Sequence[Tensor]]:
        """Caches the step's entries. Returns c_q, and the selector's projections."""
        down, *projected = self._down_proj(x)
        k = projected[0] if projected else None
        c_q = self._latents(down, self.cache(batch), self.places.slots(batch), batch, k)
        return x if c_q is None else c_q, projected

    def queries(self, c_q: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns the absorbed queries, [tokens, heads, kv_lora_rank + rope_dim]."""
        q = self._q_up_proj(c_q).unflatten(1, (self._spec.num_heads, -1))
        return self.heads.absorb(q, batch)

    def gather_beside_queries(
        self, c_q: Tensor, batch: ForwardBatch, prefills: GatheredPrefills
    ) -> tuple[Tensor, Tensor]:
        """Returns the gathered cache and the absorbed queries, which it computes while the pages travel."""
        gathered = self._gather.start(self.cache(batch), prefills.blocks)
        q = self.queries(c_q, batch)
        return gathered(), q


class DenseMLA:
    def __init__(self, ctx: BuildContext, spec: MLASpec, prefix: str) -> None:
        self._ctx = ctx
        self._projections = MLAProjections(ctx, spec, prefix)
        dcp_size = ctx.dcp_group.world_size
        problem = functools.partial(
            DenseMLAProblem,
            ctx.device,
            ctx.dtype,
            entry=self._projections.entry,
            page_size=ctx.block_size,
            heads=dcp_size * spec.num_heads,
            scale=spec.softmax_scale,
            returns_lse=dcp_size > 1,
        )
        self._decode = ctx.library.bind(DENSE_MLA, problem(decodes=True), ctx.max_decoding)
        self._prefill = ctx.library.bind(DENSE_MLA, problem(decodes=False), ctx.max_tokens)
        if ctx.cache_gather:
            own_heads = problem(decodes=False, heads=spec.num_heads, returns_lse=False)
            self._gathered_prefill = ctx.library.bind(DENSE_MLA, own_heads, ctx.max_tokens)

    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        """[tokens, hidden_size] -> [tokens, hidden_size]"""
        projections = self._projections
        c_q, _ = projections.latents(x, batch)
        if prefills := gathered_prefills(self._ctx, batch):
            gathered, q = projections.gather_beside_queries(c_q, batch, prefills)
        else:
            q = projections.queries(c_q, batch)
        # The decodes are a call of their own, so that their long contexts are split over the device.
        num_decodes = batch.inputs.num_decodes + batch.num_drafts
        parts = []
        if num_decodes:
            parts.append(self._attend(self._decode, q, batch, slice(num_decodes)))
        if prefills:
            context = self._context(batch, slice(num_decodes, None))._replace(
                block_table=prefills.block_table, requests=prefills.requests, lengths=prefills.lengths
            )
            latent = self._gathered_prefill(q[num_decodes:], gathered, context).out
            parts.append(projections.heads.values(latent))
        elif num_decodes < len(x):
            parts.append(self._attend(self._prefill, q, batch, slice(num_decodes, None)))
        return MixerOutput(projections.o_proj((torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1)))

    def _attend(
        self, kernel: Callable[..., MLAOutput], q: Tensor, batch: ForwardBatch, tokens: slice
    ) -> Tensor:
        """Returns [tokens, heads, v_head_dim] for those tokens of the step."""
        context = self._context(batch, tokens)
        cache = self._projections.cache(batch)
        return self._projections.heads.attend(q[tokens], lambda all_heads: kernel(all_heads, cache, context))

    def _context(self, batch: ForwardBatch, tokens: slice) -> PagedContext:
        def make() -> PagedContext:
            metadata = batch.token_metadata
            lengths = self._projections.places.lengths(batch)
            columns = (metadata.requests, lengths, metadata.before, metadata.after)
            # A slice that starts further in may be unaligned, for which Triton would compile anew.
            aligned = (column[tokens].clone() if tokens.start else column[tokens] for column in columns)
            return PagedContext(batch.inputs.block_table, *aligned)

        return batch.memoized(("paged context", tokens.start, tokens.stop), make)


class SparseMLA:
    def __init__(self, ctx: BuildContext, spec: SparseMLASpec, prefix: str) -> None:
        self._ctx = ctx
        self._device = ctx.device
        self._indexer = self._build_indexer(ctx, spec, prefix) if spec.indexer else None
        self._projections = MLAProjections(ctx, spec, prefix, self._indexer)
        dcp_size = ctx.dcp_group.world_size
        problem = MLAProblem(
            ctx.device,
            ctx.dtype,
            entry=self._projections.entry,
            page_size=ctx.block_size,
            heads=dcp_size * spec.num_heads,
            top_k=spec.topk,
            scale=spec.softmax_scale,
            returns_lse=dcp_size > 1,
        )
        self._sparse_mla = ctx.library.bind(SPARSE_MLA, problem, ctx.max_tokens)
        if ctx.cache_gather:
            own_heads = replace(problem, heads=spec.num_heads, returns_lse=False)
            self._gathered_mla = ctx.library.bind(SPARSE_MLA, own_heads, ctx.max_tokens)

    def _build_indexer(self, ctx: BuildContext, spec: SparseMLASpec, prefix: str) -> SlotSelector:
        return _DSAIndexer(ctx, spec, prefix)

    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        """[tokens, hidden_size] -> [tokens, hidden_size], with the cache slots that it attended to.

        Given `topk_indices`, [tokens, topk], it attends to those cache slots and runs no indexer.
        """
        projections = self._projections
        c_q, projected = projections.latents(x, batch)

        def choose() -> Tensor:
            if topk_indices is not None:
                return topk_indices
            assert self._indexer is not None
            return self._indexer(projected, c_q, batch)

        if prefills := gathered_prefills(self._ctx, batch):
            slots = choose()
            gathered, q = projections.gather_beside_queries(c_q, batch, prefills)
            out = self._in_slices(q, slots, gathered, batch, prefills.first_token)
            return MixerOutput(out, topk_indices=slots, is_summed=True)

        if topk_indices is None:  # The two are independent, so a CUDA graph runs them side by side.
            slots, q = with_side_stream(self._device, choose, lambda: projections.queries(c_q, batch))
        else:
            slots, q = topk_indices, projections.queries(c_q, batch)
        return MixerOutput(projections.o_proj(self._attend(q, slots, batch).flatten(1)), topk_indices=slots)

    def _in_slices(
        self, q: Tensor, slots: Tensor, gathered: Tensor, batch: ForwardBatch, first: int
    ) -> Tensor:
        """Returns the all-reduced output of a step that gathers. The decodes go with the first slice."""
        group = self._ctx.tp_group
        sizes = slice_sizes(len(q) - first)
        outputs: list[Tensor] = []
        waits = []
        for own_q, own_slots in zip(q[first:].split(sizes), slots[first:].split(sizes), strict=True):
            latent = self._gathered_mla(
                aligned_contiguous(own_q), gathered, aligned_contiguous(own_slots)
            ).out
            values = self._projections.heads.values(latent)
            if first and not outputs:
                values = torch.cat([self._attend(q[:first], slots[:first], batch), values])
            outputs.append(self._projections.o_proj(values.flatten(1)).contiguous())
            if isinstance(group, PartialSums):  # otherwise the projection has all-reduced
                waits.append(group.whole.start_all_reduce(outputs[-1]))
        for wait in waits:
            wait()
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend(self, q: Tensor, slots: Tensor, batch: ForwardBatch) -> Tensor:
        """Attends over the cache where it lies. Returns [tokens, heads, v_head_dim]."""
        cache = self._projections.cache(batch)
        return self._projections.heads.attend(q, lambda all_heads: self._sparse_mla(all_heads, cache, slots))


class _DSAIndexer:
    """The indexer's inputs in DeepSeek Sparse Attention (DSA): a key for each token, and queries from c_q."""

    def __init__(self, ctx: BuildContext, mla: SparseMLASpec, prefix: str) -> None:
        spec = mla.indexer
        assert spec is not None
        rope = RotaryEmbedding(ctx, mla.rope, interleaved=mla.indexer_rope_interleave)
        self._q_proj = Linear(ctx, f"{prefix}index_q")
        self._q_rope = NormRope(ctx, num_heads=spec.num_heads, head_dim=spec.head_dim, rope=rope)
        k_norm_rope = NormRope(
            ctx,
            num_heads=1,
            head_dim=spec.head_dim,
            norm=Norm(spec.head_dim, INDEX_NORM_EPS, centered=True),  # This is a LayerNorm.
            weight=f"{prefix}index_norm",
            rope=rope,
        )
        self._indexer = Indexer(ctx, spec, prefix)
        self.projections: Sequence[Sequence[str]] = [[f"{prefix}index_k"], [f"{prefix}index_weights"]]
        self.keys: IndexKeys | None = IndexKeys(k_norm_rope, self._indexer)

    def __call__(self, projected: Sequence[Tensor], c_q: Tensor, batch: ForwardBatch) -> Tensor:
        _, weights = projected
        return self._indexer(self._q_rope(self._q_proj(c_q), batch.positions), weights, batch)
