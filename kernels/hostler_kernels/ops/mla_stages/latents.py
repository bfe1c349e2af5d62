# SPDX-License-Identifier: Apache-2.0
"""MLA's latents in Triton. A program norms one latent of one token, and caches it. Bound by the launch."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.mla_triton import entry_constants, write_mla_entry
from hostler_kernels.ops.cache_write.scatter import store_entries
from hostler_kernels.ops.mla_stages.reference import Latent, LatentsProblem, NormedLatents
from hostler_kernels.ops.norm_rope.arithmetic import find_partners, load_cos_sin, rotate
from hostler_kernels.ops.norm_rope.fused import load_gains, norm_and_rotate
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

_WARPS = 4


@kernel()
def _cache_entry(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    slot_ptr: tl.tensor,
    position_ptr: tl.tensor,
    cos_sin_cache: tl.tensor,
    NORMS_ROPE: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Holds the latent and the RoPE part apart, as the cache's formats take them."""
    latent_dims = tl.arange(0, BLOCK_LATENT)
    rope_dims = LATENT_DIM + tl.arange(0, BLOCK_ROPE)
    in_rope = rope_dims < LATENT_DIM + ROPE_DIM
    gains = load_gains(weight, latent_dims, latent_dims < LATENT_DIM, 0.0)
    rope_weight = weight if NORMS_ROPE else None
    pdl_wait(PDL)
    slot = tl.load(slot_ptr).to(tl.int64)
    latent = tl.load(source + latent_dims, latent_dims < LATENT_DIM, 0).to(tl.float32)
    unrotated = tl.load(source + rope_dims, in_rope, 0).to(tl.float32)
    rope = unrotated * load_gains(rope_weight, rope_dims, in_rope, 0.0)
    if cos_sin_cache is not None:  # The norm's factor commutes with the rotation.
        _, partners, pair, sign = find_partners(rope_dims, LATENT_DIM, ROPE_DIM, INTERLEAVED)
        other = tl.load(source + partners, in_rope, 0) * load_gains(rope_weight, partners, in_rope, 0.0)
        cos, sin = load_cos_sin(cos_sin_cache, tl.load(position_ptr), pair, None, ROPE_DIM)
        rope = rotate(rope, other, cos, sin, sign)
    squares = tl.sum(latent * latent)
    if NORMS_ROPE:
        scale = tl.rsqrt((squares + tl.sum(unrotated * unrotated)) / (LATENT_DIM + ROPE_DIM) + EPSILON)
        rope *= scale
    else:
        scale = tl.rsqrt(squares / LATENT_DIM + EPSILON)
    latent = (latent * scale * gains).to(out.dtype.element_ty)
    rope = rope.to(out.dtype.element_ty)
    tl.store(out + latent_dims, latent, latent_dims < LATENT_DIM)
    tl.store(out + rope_dims, rope, in_rope)
    if slot >= 0:
        entry_ptr = cache + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * ENTRY_WIDTH
        write_mla_entry(
            entry_ptr, latent, rope, FORMAT, LATENT_DIM, ROPE_DIM, SCALE_GROUP, SCALES_OFFSET, ROPE_OFFSET
        )


@kernel()
def _norm_latents(
    slots: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    entries: tl.tensor,
    entry_stride: tl.tensor,
    entry_weight: tl.tensor,
    entries_out: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    NORMS_ROPE: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    ROPE_OFFSET: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    PDL: tl.constexpr,
    queries: tl.tensor | None = None,
    query_stride: tl.tensor | None = None,
    query_weight: tl.tensor | None = None,
    queries_out: tl.tensor | None = None,
    QUERY_SIZE: tl.constexpr = 0,
    QUERY_EPSILON: tl.constexpr = 0,
    BLOCK_QUERY: tl.constexpr = 0,
    keys: tl.tensor | None = None,
    key_stride: tl.tensor | None = None,
    key_weight: tl.tensor | None = None,
    key_bias: tl.tensor | None = None,
    keys_out: tl.tensor | None = None,
    key_cache: tl.tensor | None = None,
    key_page_stride: tl.tensor | None = None,
    KEY_SIZE: tl.constexpr = 0,
    KEY_EPSILON: tl.constexpr = 0,
    KEY_INTERLEAVED: tl.constexpr = False,
    KEY_FORMAT: tl.constexpr = None,
    BLOCK_KEY: tl.constexpr = 0,
) -> None:
    """The grid is [tokens, latents]: the entry, and then the query and the key if there are any."""
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        _cache_entry(
            entries + token * entry_stride, entry_weight, entries_out + token * (LATENT_DIM + ROPE_DIM),
            cache, page_stride, slots + token, positions + token, cos_sin_cache,
            NORMS_ROPE, EPSILON, INTERLEAVED, PAGE_SIZE, FORMAT, LATENT_DIM, ROPE_DIM,
            SCALE_GROUP, SCALES_OFFSET, ROPE_OFFSET, ENTRY_WIDTH, BLOCK_LATENT, BLOCK_ROPE, PDL,
        )  # fmt: skip
    elif tl.program_id(1) == 1:
        if queries is not None:
            dims = tl.arange(0, BLOCK_QUERY)[None, :]
            gains = load_gains(query_weight, dims, dims < QUERY_SIZE, 0.0)
            pdl_wait(PDL)
            query = norm_and_rotate(
                queries + token * query_stride, dims, dims < QUERY_SIZE, gains, query_weight, None, None,
                None, QUERY_SIZE, QUERY_EPSILON, 0.0, 0, 0, False, 1,
            )  # fmt: skip
            tl.store(queries_out + token * QUERY_SIZE + dims, query, dims < QUERY_SIZE)
    elif keys is not None:
        key_dims = tl.arange(0, BLOCK_KEY)[None, :]
        key_gains = load_gains(key_weight, key_dims, key_dims < KEY_SIZE, 0.0)
        pdl_wait(PDL)
        slot = tl.load(slots + token + tl.arange(0, 1)).to(tl.int64)
        key = norm_and_rotate(
            keys + token * key_stride, key_dims, key_dims < KEY_SIZE, key_gains, key_weight, key_bias,
            tl.load(positions + token), cos_sin_cache,
            KEY_SIZE, KEY_EPSILON, 0.0, 0, ROPE_DIM, KEY_INTERLEAVED, 1,
        ).to(entries_out.dtype.element_ty)  # fmt: skip
        tl.store(keys_out + token * KEY_SIZE + key_dims, key, key_dims < KEY_SIZE)
        page_ptr = key_cache + slot // PAGE_SIZE * key_page_stride
        store_entries(page_ptr, slot % PAGE_SIZE, slot >= 0, key, KEY_FORMAT, KEY_SIZE, PAGE_SIZE)


def norm_latents(
    problem: LatentsProblem,
    slots: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    entry: Latent,
    query: Latent | None,
    key: Latent | None,
) -> NormedLatents:
    out = NormedLatents(
        entry=entry.values.new_empty(entry.values.shape),
        query=query.values.new_empty(query.values.shape) if query else None,
        key=key.values.new_empty(key.values.shape) if key else None,
    )
    options: dict[str, object] = {}
    if query:
        assert problem.query and problem.query.norm
        options |= {
            "queries": query.values,
            "query_stride": query.values.stride(0),
            "query_weight": query.weight,
            "queries_out": out.query,
            "QUERY_SIZE": problem.query.head_dim,
            "QUERY_EPSILON": problem.query.norm.epsilon,
            "BLOCK_QUERY": next_power_of_two(problem.query.head_dim),
        }
    if key:
        assert problem.key and problem.key.norm and problem.key.rope and problem.key_write
        assert key.cache is not None
        options |= {
            "keys": key.values,
            "key_stride": key.values.stride(0),
            "key_weight": key.weight,
            "key_bias": key.bias,
            "keys_out": out.key,
            "key_cache": key.cache,
            "key_page_stride": key.cache.stride(0),
            "KEY_SIZE": problem.key.head_dim,
            "KEY_EPSILON": problem.key.norm.epsilon,
            "KEY_INTERLEAVED": problem.key.rope.interleaved,
            "KEY_FORMAT": problem.key_write.format.name if problem.key_write.format else None,
            "BLOCK_KEY": next_power_of_two(problem.key.head_dim),
        }
    assert problem.entry.norm and entry.cache is not None
    launch(
        _norm_latents,
        (len(slots), 1 + bool(query) + bool(key)),
        problem.device,
        slots,
        positions,
        cos_sin_cache,
        entries=entry.values,
        entry_stride=entry.values.stride(0),
        entry_weight=entry.weight,
        entries_out=out.entry,
        cache=entry.cache,
        page_stride=entry.cache.stride(0),
        NORMS_ROPE=problem.entry.norm.size > problem.write.entry.latent_dim,
        EPSILON=problem.entry.norm.epsilon,
        INTERLEAVED=problem.entry.rope is not None and problem.entry.rope.interleaved,
        PAGE_SIZE=problem.write.page_size,
        **entry_constants(problem.write.entry),
        **options,
        num_warps=_WARPS,
    )
    return out
