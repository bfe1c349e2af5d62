# SPDX-License-Identifier: Apache-2.0
"""Grouped-query attention (GQA; Ainslie et al.) over the paged KV cache.

q, k, v = qkv_proj(x)                       # [tokens, heads, head_dim]; k and v have kv_heads
q, k    = RoPE(RMSNorm(q)), RoPE(RMSNorm(k))  # only some families have the norms
out     = o_proj(softmax(scale q K') V)     # over the sequence so far, or its sliding window

A sink is one more score in a head's softmax. An output gate multiplies each head before o_proj.
A layer with a `kv_source` computes only q, and attends to that earlier layer's cache.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_api.models.components.gqa import GQASpec
from hostler_api.prefill_graphs import FEW_PREFILLS, GRAPHED_TOKENS
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_engine.layers.interfaces import MixerOutput, StartsWithStage
from hostler_engine.layers.linear import Linear
from hostler_engine.layers.norm import NormRope
from hostler_engine.layers.rope import RotaryEmbedding, cos_sin_cache
from hostler_engine.layers.stage import EpilogueStage, Stage, StageInput
from hostler_kernels.formats.kv import KV_FORMATS
from hostler_kernels.ops.attention.gqa.op import DECODE_ATTENTION, PREFILL_ATTENTION, WRITE_AND_DECODE
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.cache_write.op import CACHE_WRITE
from hostler_kernels.ops.norm_rope.op import QKV_ROPE
from hostler_kernels.ops.norm_rope.reference import Norm, QKVRopeProblem
from hostler_kernels.ops.stages.op import ROTARY_LINEAR
from hostler_kernels.ops.stages.reference import RotaryProblem
from hostler_kernels.runtime.batch import Batch


class _Projected(NamedTuple):
    q: Tensor  # [tokens, heads, head_dim]
    qkv: Tensor | None  # the projection, if it has an output gate's logits
    entries: Tensor | None = None  # [tokens, 2, kv_heads, head_dim], which a quantized cache still lacks


class GQA(StartsWithStage):
    def __init__(self, ctx: BuildContext, spec: GQASpec, prefix: str) -> None:
        self._region = f"{prefix}kv" if spec.kv_source is None else f"{spec.kv_source}.kv"
        qkv_proj = Linear(ctx, *(prefix + name for name in spec.projections))
        self._o_proj = Linear(ctx, f"{prefix}o")
        self._queries: _QueryRope | _RopeAndCache
        if spec.kv_source is None:
            self._queries = _RopeAndCache(ctx, spec, prefix, qkv_proj, self._o_proj)
        else:
            self._queries = _QueryRope(ctx, spec, prefix, qkv_proj)
        self.stage = self._queries.stage
        self._sinks = ctx.parameters.register(f"{prefix}sinks") if spec.has_sinks else None
        self._output_gate: NormRope | None = None
        if spec.output_gate:
            self._output_gate = NormRope(ctx, num_heads=spec.num_heads, head_dim=spec.head_dim, gated=True)
        window = spec.sliding_window
        problem = AttentionProblem(
            ctx.device,
            ctx.dtype,
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            block_size=ctx.block_size,
            scale=spec.softmax_scale,
            window=window if window and window < ctx.max_length else None,
            max_chunks=max(ctx.max_sequences, FEW_PREFILLS),
            format=KV_FORMATS.get(ctx.kv_dtype),
            has_sinks=spec.has_sinks,
        )
        self._decode = ctx.library.bind(DECODE_ATTENTION, problem, ctx.max_decoding)
        with_drafts = replace(problem, draft_depth=ctx.draft_depth)
        self._decode_with_drafts = ctx.library.bind(DECODE_ATTENTION, with_drafts, ctx.max_decoding)
        expanding = problem.expanding_into(ctx.expansion_arena, ctx.expanded_bytes)
        self._prefill = ctx.library.bind(PREFILL_ATTENTION, expanding, ctx.max_tokens)
        if problem.format and spec.kv_source is None:
            self._cache_write = ctx.library.bind(CACHE_WRITE, problem.write, ctx.max_tokens)
            self._write_and_decode = ctx.library.bind(WRITE_AND_DECODE, problem, ctx.max_decoding)

    def __call__(self, x: StageInput, batch: ForwardBatch, topk_indices: Tensor | None) -> MixerOutput:
        inputs = batch.attention_inputs(self._region)
        kv_cache = batch.caches[self._region]  # [blocks, 2, kv_heads, block_size, head_dim]
        num_decodes = inputs.num_decodes
        sinks = self._sinks.value if self._sinks else None
        q, qkv, entries = self._queries(x, kv_cache, inputs)
        # Nothing is written for a graph's spare tokens, and leftovers would send them to every expert.
        # So they stay zero from one layer to the next, and the layers share a buffer that is cleared once.
        if num_decodes < len(q) <= GRAPHED_TOKENS:
            out = batch.memoized(("attention output", q.shape), lambda: torch.zeros_like(q))
        else:
            out = torch.empty_like(q)
        if entries is not None:
            only_decodes = num_decodes == len(q) and not batch.num_drafts
            if only_decodes and self._write_and_decode.has_route(num_decodes):
                self._write_and_decode(q, out, kv_cache, inputs, sinks, entries)
                return self._output(out, qkv)
            self._cache_write(entries, kv_cache, inputs.slots)
        if num_decodes:
            decode = self._decode_with_drafts if batch.num_drafts else self._decode
            decode(q[:num_decodes], out[:num_decodes], kv_cache, inputs, sinks)
        if num_decodes < len(q):
            self._prefill(q, out, kv_cache, inputs, sinks)
        return self._output(out, qkv)

    def _output(self, out: Tensor, qkv: Tensor | None) -> MixerOutput:
        if self._output_gate:
            assert qkv is not None
            _, num_heads, head_dim = out.shape
            out = self._output_gate(out, gates=qkv.unflatten(1, (-1, head_dim))[:, 1 : 2 * num_heads : 2])
        return MixerOutput(self._o_proj(out.flatten(1)))


class _QueryRope:
    """Projects, norms and rotates q, in a layer that writes no cache."""

    def __init__(self, ctx: BuildContext, spec: GQASpec, prefix: str, q_proj: Linear) -> None:
        self.stage = Stage(ctx, q_proj)
        eps = spec.qk_norm_eps
        self._norm_rope = NormRope(
            ctx,
            num_heads=spec.num_heads,
            head_dim=spec.head_dim,
            norm=Norm(spec.head_dim, eps, offset=float(spec.zero_centered_norms)) if eps else None,
            weight=f"{prefix}q_norm" if eps else None,
            rope=RotaryEmbedding(ctx, spec.rope, interleaved=False),
        )

    def __call__(self, x: StageInput, kv_cache: Tensor, inputs: Batch) -> _Projected:
        projected, _ = self.stage.project(x)
        return _Projected(self._norm_rope(projected, inputs.positions), projected)


class _RopeAndCache:
    """Projects q, k and v, norms and rotates q and k, and writes k and v to the cache.

    A stage does all that, where it also takes over the norm of its input. For a quantized cache, k and v go
    to a staging cache that has a block for each token of the step, which the caller then quantizes.
    """

    def __init__(
        self, ctx: BuildContext, spec: GQASpec, prefix: str, qkv_proj: Linear, o_proj: Linear
    ) -> None:
        self._o_proj = o_proj
        has_norms = spec.qk_norm_eps is not None
        self._q_norm = ctx.parameters.register(f"{prefix}q_norm") if has_norms else None
        self._k_norm = ctx.parameters.register(f"{prefix}k_norm") if has_norms else None
        self._cos_sin_cache = cos_sin_cache(ctx, spec.rope)
        self._is_quantized = ctx.kv_dtype in KV_FORMATS
        problem = QKVRopeProblem(
            ctx.device,
            ctx.dtype,
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            block_size=1 if self._is_quantized else ctx.block_size,
            norm_epsilon=spec.qk_norm_eps,
            rotary_dim=spec.rope.rotary_dim,
            norm_offset=float(spec.zero_centered_norms),
            gated=spec.output_gate,
            norms_values=spec.norms_values,
            values_from_keys=spec.values_from_keys,
        )
        self._qkv_rope = ctx.library.bind(QKV_ROPE, problem, ctx.max_tokens)
        self.stage = Stage(ctx, qkv_proj)
        if not spec.output_gate:  # The gates lie in the projection, which this stage does not keep.
            self.stage = EpilogueStage(
                ctx,
                qkv_proj,
                self._qkv_rope,
                ROTARY_LINEAR,
                lambda linear: RotaryProblem(ctx.device, ctx.dtype, linear, norm=None, rope=problem),
            )
        if self._is_quantized:
            self._staging_block = (2, spec.num_kv_heads, 1, spec.head_dim)
            self._staging_slots = torch.arange(
                ctx.max_tokens, dtype=torch.int32, device=ctx.device.torch_device
            )

    def __call__(self, x: StageInput, kv_cache: Tensor, inputs: Batch) -> _Projected:
        if not self._is_quantized:
            return _Projected(*self._project_into(x, kv_cache, inputs.positions, inputs.slots))
        rows = x if isinstance(x, Tensor) else x.update
        staging = rows.new_empty(len(rows), *self._staging_block)
        q, qkv = self._project_into(x, staging, inputs.positions, self._staging_slots[: len(rows)])
        return _Projected(q, qkv, entries=staging[..., 0, :])

    def _project_into(
        self, x: StageInput, kv_cache: Tensor, positions: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        q_norm = self._q_norm.value if self._q_norm else None
        k_norm = self._k_norm.value if self._k_norm else None
        arguments = (kv_cache, positions, slots, self._cos_sin_cache, q_norm, k_norm)
        if isinstance(self.stage, EpilogueStage):
            o_weight, _ = self._o_proj.operands
            return self.stage(x, *arguments, upcoming=o_weight[0]), None
        qkv, _ = self.stage.project(x)
        return self._qkv_rope(qkv, *arguments), qkv
