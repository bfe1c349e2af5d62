# SPDX-License-Identifier: Apache-2.0
"""The attention of the DeepSeek-V4 report: one softmax over a sliding window, compressed entries and a sink.

One vector is both key and value for all heads, so RoPE on the keys also rotates the values. The inverse
rotation of the output makes their positions relative again.

    c_q = RMSNorm(q_down(x))                      # [tokens, q_lora_rank]
    q   = RoPE(RMSNorm(q_up(c_q)))                # [tokens, heads, head_dim]
    kv  = RoPE(RMSNorm(kv_down(x)))               # [tokens, head_dim]: kept for the window
    KV  = the window's kv, and compressed entries: an indexer's top-k (CSA), all (HCA), or none
    out = o_proj(o_down(inverse RoPE(softmax([q KV' / sqrt(head_dim), sink]) KV)))
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hostler_api.models.components.base import IndexerSpec
from hostler_api.models.components.compressed_attention import CompressedAttentionSpec, CompressorSpec
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.dcp import LocalPlaces
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.indexer import Indexer
from hostler_engine.layers.interfaces import MixerOutput
from hostler_engine.layers.latents import Latents, query_norm
from hostler_engine.layers.linear import JoinedLinears, Linear
from hostler_engine.layers.mla import mla_entry
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.rope import RotaryEmbedding
from hostler_engine.layers.state_ring import Compressor, StateRing
from hostler_kernels.formats.mla import MLAEntry
from hostler_kernels.ops.attention.indexer.op import INDEX_TOPK
from hostler_kernels.ops.attention.indexer.reference import TopKProblem
from hostler_kernels.ops.attention.mla.op import MLA_CACHE_WRITE, SPARSE_MLA
from hostler_kernels.ops.attention.mla.reference import MLAProblem, MLAWriteProblem, SlidingWindow
from hostler_kernels.ops.norm_rope.reference import Norm
from hostler_kernels.runtime.side_stream import with_side_stream


class CompressedAttention:
    def __init__(self, ctx: BuildContext, spec: CompressedAttentionSpec, prefix: str) -> None:
        self._device = ctx.device
        entry = mla_entry(spec.nope_dim, spec.rope.rotary_dim, ctx.kv_dtype)
        self._compressed = _CompressedCache(ctx, spec, prefix, entry) if spec.compress_ratio else None
        down = [f"{prefix}q_down", f"{prefix}kv_down"]
        self._down_proj = JoinedLinears(
            ctx, down, *(self._compressed.projections if self._compressed else ())
        )
        self._latents = Latents(
            ctx,
            query=query_norm(ctx, prefix, size=spec.q_lora_rank, eps=spec.norm_eps),
            entry=_entry_norm_rope(ctx, spec, f"{prefix}kv_norm", spec.head_dim),
            write=MLAWriteProblem(ctx.device, ctx.dtype, entry=entry, page_size=1),
        )
        self._token_indices = torch.arange(ctx.max_tokens, dtype=torch.int32, device=ctx.device.torch_device)
        self._q_up_proj = Linear(ctx, f"{prefix}q_up")
        self._q_norm_rope = NormRope(
            ctx,
            num_heads=spec.num_heads,
            head_dim=spec.head_dim,
            norm=Norm(spec.head_dim, spec.norm_eps, weighted=False),
            rope=_trailing_rope(ctx, spec, spec.head_dim),
        )
        self._inverse_rope = NormRope(
            ctx,
            num_heads=spec.num_heads,
            head_dim=spec.head_dim,
            rope=_trailing_rope(ctx, spec, spec.head_dim, inverse=True),
        )
        self._window = StateRing(ctx, f"{prefix}window")
        self._sinks = ctx.parameters.register(f"{prefix}sinks")

        attention = MLAProblem(
            ctx.device,
            ctx.dtype,
            entry=entry,
            page_size=self._compressed.page_size if self._compressed else 1,
            heads=spec.num_heads,
            top_k=self._compressed.topk if self._compressed else 0,
            scale=spec.head_dim**-0.5,
            window=spec.window_size,
            ring_length=self._window.length,
        )
        self._attention = ctx.library.bind(SPARSE_MLA, attention, ctx.max_tokens)
        self._o_down_proj = Linear(ctx, *ctx.parameters.names_under(f"{prefix}o_down."), grouped=True)
        self._o_proj = Linear(ctx, f"{prefix}o")

    def __call__(self, x: Tensor, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        down, *projected = self._down_proj(x)
        ring = self._window.view(batch)
        # The step's own entries get the cache's format, as a cache with one block for each token.
        new_entries = ring.new_empty(len(x), 1, self._window.width)
        c_q = self._latents(down, new_entries, self._token_indices[: len(x)], batch)
        assert c_q is not None
        window = SlidingWindow(new_entries[:, 0], ring, batch.token_metadata, self._sinks.value)

        def queries() -> Tensor:
            return self._q_norm_rope(self._q_up_proj(c_q), batch.positions)

        if compressed := self._compressed:  # The two are independent, so a CUDA graph runs them side by side.
            chosen, q = with_side_stream(self._device, lambda: compressed(projected, c_q, batch), queries)
        else:
            chosen, q = None, queries()
        cache, slots = chosen or (None, None)
        out = self._attention(q, cache, slots, window).out
        del q  # It is as large as `out`.
        self._window.update(new_entries[:, 0], batch)
        out = self._inverse_rope(out, batch.positions).flatten(1)
        return MixerOutput(self._o_proj(self._o_down_proj(out)))


class _CompressedCache:
    """What a layer keeps beyond its window, and the choice of entries that each token reads.

    Its `projections` of x join the down projection, and it is called with their results.
    """

    def __init__(
        self, ctx: BuildContext, spec: CompressedAttentionSpec, prefix: str, entry: MLAEntry
    ) -> None:
        compressor = spec.kv_compressor
        assert compressor is not None
        self._region = f"{prefix}compressed"
        self.page_size = ctx.block_size // compressor.ratio
        self._select = (
            _TopKEntries(ctx, spec, spec.indexer, prefix)
            if spec.indexer
            else _AllEntries(ctx, compressor.ratio)
        )
        self.topk = self._select.topk
        self._compressor = _GatedCompressor(ctx, spec, compressor, prefix)
        self.projections = [self._compressor.projection, *self._select.projections]
        write = MLAWriteProblem(ctx.device, ctx.dtype, entry=entry, page_size=self.page_size)
        self._cache_write = ctx.library.bind(MLA_CACHE_WRITE, write, ctx.max_tokens)

    def __call__(
        self, projected: Sequence[Tensor], c_q: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """Caches the groups that the step completes. Returns the cache, and [tokens, topk] slots in it."""
        cache = batch.caches[self._region]
        entries, slots = self._compressor(projected[0], batch)
        self._cache_write(entries[:, 0], cache, slots)
        return cache, self._select(projected[1:], c_q, batch)


class _GatedCompressor:
    """Pools the values and gates of its `projection`."""

    def __init__(
        self, ctx: BuildContext, attention: CompressedAttentionSpec, spec: CompressorSpec, prefix: str
    ) -> None:
        name = f"{prefix}{spec.name}"
        self.projection = [f"{name}_values", f"{name}_gates"]
        self._compressor = Compressor(
            ctx,
            region=f"{name}_group",
            head_dim=spec.head_dim,
            ratio=spec.ratio,
            norm_rope=_entry_norm_rope(ctx, attention, f"{name}_norm", spec.head_dim),
            gate_bias=f"{name}_places",
            overlaps=spec.overlaps,
        )

    def __call__(self, projected: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        return self._compressor(projected, batch)


class _TopKEntries:
    """CSA's choice. The indexer's keys come from a compressor of its own."""

    def __init__(
        self, ctx: BuildContext, attention: CompressedAttentionSpec, spec: IndexerSpec, prefix: str
    ) -> None:
        assert attention.index_compressor is not None
        self.topk = spec.topk
        self._compressor = _GatedCompressor(ctx, attention, attention.index_compressor, prefix)
        self._q_proj = Linear(ctx, f"{prefix}index_q")
        self.projections = [self._compressor.projection, [f"{prefix}index_weights"]]
        rope = _trailing_rope(ctx, attention, spec.head_dim)
        self._q_rope = NormRope(ctx, num_heads=spec.num_heads, head_dim=spec.head_dim, rope=rope)
        self._indexer = Indexer(ctx, spec, prefix)

    def __call__(self, projected: Sequence[Tensor], c_q: Tensor, batch: ForwardBatch) -> Tensor:
        values_and_gates, weights = projected
        k, slots = self._compressor(values_and_gates, batch)
        self._indexer.write_keys(k, slots, batch)
        q = self._q_rope(self._q_proj(c_q), batch.positions)
        return self._indexer(q, weights, batch)


class _AllEntries:
    """HCA's choice: a top-k with room for every entry. The layers of one ratio compute it once a step."""

    def __init__(self, ctx: BuildContext, ratio: int) -> None:
        self._ratio = ratio
        self._places = LocalPlaces(ctx, ratio=ratio)
        self.projections: list[list[str]] = []
        self.topk = max(1, ctx.max_length // ratio)
        self._equal_scores = torch.zeros(1, self.topk, device=ctx.device.torch_device)
        problem = TopKProblem(ctx.device, ctx.dtype, top_k=self.topk, page_size=ctx.block_size // ratio)
        self._index_topk = ctx.library.bind(INDEX_TOPK, problem, ctx.max_tokens)

    def __call__(self, projected: Sequence[Tensor], c_q: Tensor, batch: ForwardBatch) -> Tensor:
        def all_slots() -> Tensor:
            num_visible = self._places.lengths(batch)
            scores = self._equal_scores.expand(len(c_q), -1)
            return self._index_topk(scores, batch.inputs.block_table, batch.request_indices, num_visible)

        return batch.memoized(("all entries", self._ratio), all_slots)


def _trailing_rope(
    ctx: BuildContext, spec: CompressedAttentionSpec, head_dim: int, *, inverse: bool = False
) -> RotaryEmbedding:
    """Returns the layer's RoPE on the last values of a head."""
    offset = head_dim - spec.rope.rotary_dim
    return RotaryEmbedding(ctx, spec.rope, offset=offset, interleaved=True, inverse=inverse)


def _entry_norm_rope(
    ctx: BuildContext, spec: CompressedAttentionSpec, weight: str, head_dim: int
) -> NormRope:
    """Returns the norm and RoPE that a vector gets before it is cached."""
    norm = Norm(head_dim, spec.norm_eps)
    rope = _trailing_rope(ctx, spec, head_dim)
    return NormRope(ctx, num_heads=1, head_dim=head_dim, norm=norm, weight=weight, rope=rope)
