# SPDX-License-Identifier: Apache-2.0
"""MLA's latents in Triton. A program norms one latent of one token, and caches it. Bound by the launch."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.formats.mla_triton import entry_constants, write_mla_entry
from hostler_kernels.ops.cache_write.scatter import store_entries
from hostler_kernels.ops.mla_stages.reference import Latent, LatentsProblem, NormedLatents
from hostler_kernels.ops.norm_rope.fused import load_gains, norm_and_rotate
from hostler_kernels.ops.norm_rope.reference import Norm, NormRopeProblem, Rope
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import next_power_of_two

_WARPS = 4


@kernel()
def _norm_latent(
    values: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cos_sin_cache: tl.tensor,
    SIZE: tl.constexpr,
    NORM_SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    ROPE_START: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the program's latent. Returns it as [1, BLOCK] with zeros past SIZE, and the token's slot."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)[None, :]
    gains = load_gains(weight, dims, dims < NORM_SIZE, 0.0)
    pdl_wait(PDL)
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token) if ROPE_SIZE else None
    result = norm_and_rotate(
        values + token * stride, dims, dims < SIZE, gains, weight, bias, position, cos_sin_cache,
        NORM_SIZE, EPSILON, 0.0, ROPE_START, ROPE_SIZE, INTERLEAVED, 1,
    ).to(out.dtype.element_ty)  # fmt: skip
    tl.store(out + token * SIZE + dims, result, dims < SIZE)
    return result, slot


@kernel()
def _part_of(latent: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[1, size] -> [BLOCK]: COUNT values from FIRST on, and then zeros."""
    dims = tl.arange(0, BLOCK)
    part = tl.gather(tl.reshape(latent, [latent.shape[1]]), tl.where(dims < COUNT, FIRST + dims, 0), 0)
    return tl.where(dims < COUNT, part, 0)


@kernel()
def _norm_latents(
    slots: tl.tensor, positions: tl.tensor, cos_sin_cache: tl.tensor,
    entry: tl.tensor, entry_stride: tl.tensor, entry_weight: tl.tensor, entry_bias: tl.tensor,
    entry_out: tl.tensor, entry_cache: tl.tensor, entry_page_stride: tl.tensor,
    query: tl.tensor, query_stride: tl.tensor, query_weight: tl.tensor, query_bias: tl.tensor,
    query_out: tl.tensor,
    key: tl.tensor, key_stride: tl.tensor, key_weight: tl.tensor, key_bias: tl.tensor,
    key_out: tl.tensor, key_cache: tl.tensor, key_page_stride: tl.tensor,
    ENTRY_SIZE: tl.constexpr, ENTRY_NORM_SIZE: tl.constexpr, ENTRY_EPSILON: tl.constexpr,
    ENTRY_ROPE_START: tl.constexpr, ENTRY_ROPE_SIZE: tl.constexpr, ENTRY_INTERLEAVED: tl.constexpr,
    ENTRY_BLOCK: tl.constexpr,
    QUERY_SIZE: tl.constexpr, QUERY_NORM_SIZE: tl.constexpr, QUERY_EPSILON: tl.constexpr,
    QUERY_ROPE_START: tl.constexpr, QUERY_ROPE_SIZE: tl.constexpr, QUERY_INTERLEAVED: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_SIZE: tl.constexpr, KEY_NORM_SIZE: tl.constexpr, KEY_EPSILON: tl.constexpr,
    KEY_ROPE_START: tl.constexpr, KEY_ROPE_SIZE: tl.constexpr, KEY_INTERLEAVED: tl.constexpr,
    KEY_BLOCK: tl.constexpr, KEY_FORMAT: tl.constexpr,
    PAGE_SIZE: tl.constexpr, FORMAT: tl.constexpr, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr,
    SCALE_GROUP: tl.constexpr, SCALES_OFFSET: tl.constexpr, ROPE_OFFSET: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr, BLOCK_LATENT: tl.constexpr, BLOCK_ROPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [tokens, latents]: the entry, and then the query and the key if there are any."""
    if tl.program_id(1) == 0:
        normed_entry, slot = _norm_latent(
            entry, entry_stride, entry_weight, entry_bias, entry_out, slots, positions, cos_sin_cache,
            ENTRY_SIZE, ENTRY_NORM_SIZE, ENTRY_EPSILON, ENTRY_ROPE_START, ENTRY_ROPE_SIZE, ENTRY_INTERLEAVED,
            ENTRY_BLOCK, PDL,
        )  # fmt: skip
        if slot >= 0:
            write_mla_entry(
                entry_cache + slot // PAGE_SIZE * entry_page_stride + slot % PAGE_SIZE * ENTRY_WIDTH,
                _part_of(normed_entry, 0, LATENT_DIM, BLOCK_LATENT),
                _part_of(normed_entry, LATENT_DIM, ROPE_DIM, BLOCK_ROPE),
                FORMAT, LATENT_DIM, ROPE_DIM, SCALE_GROUP, SCALES_OFFSET, ROPE_OFFSET,
            )  # fmt: skip
    elif tl.program_id(1) == 1:
        if query is not None:
            _norm_latent(
                query, query_stride, query_weight, query_bias, query_out, slots, positions, cos_sin_cache,
                QUERY_SIZE, QUERY_NORM_SIZE, QUERY_EPSILON, QUERY_ROPE_START, QUERY_ROPE_SIZE,
                QUERY_INTERLEAVED, QUERY_BLOCK, PDL,
            )  # fmt: skip
    elif key is not None:
        normed_key, key_slot = _norm_latent(
            key, key_stride, key_weight, key_bias, key_out, slots, positions, cos_sin_cache,
            KEY_SIZE, KEY_NORM_SIZE, KEY_EPSILON, KEY_ROPE_START, KEY_ROPE_SIZE, KEY_INTERLEAVED, KEY_BLOCK,
            PDL,
        )  # fmt: skip
        page_ptr = key_cache + key_slot // PAGE_SIZE * key_page_stride + tl.arange(0, 1)
        has_slot = key_slot + tl.arange(0, 1) >= 0
        store_entries(page_ptr, key_slot % PAGE_SIZE, has_slot, normed_key, KEY_FORMAT, KEY_SIZE, PAGE_SIZE)


def _arguments(
    name: str, problem: NormRopeProblem | None, latent: Latent | None, out: Tensor | None
) -> dict[str, object]:
    """The kernel's arguments for one latent, whose names start with its own."""
    size = problem.head_dim if problem else 0
    norm = (problem and problem.norm) or Norm(size=0, epsilon=0)
    rope = (problem and problem.rope) or Rope(offset=0, size=0, interleaved=False)
    return {
        name: latent.values if latent else None,
        f"{name}_stride": latent.values.stride(0) if latent else None,
        f"{name}_weight": latent.weight if latent else None,
        f"{name}_bias": latent.bias if latent else None,
        f"{name}_out": out,
        f"{name.upper()}_SIZE": size,
        f"{name.upper()}_NORM_SIZE": norm.size,
        f"{name.upper()}_EPSILON": norm.epsilon,
        f"{name.upper()}_ROPE_START": rope.offset,
        f"{name.upper()}_ROPE_SIZE": rope.size,
        f"{name.upper()}_INTERLEAVED": rope.interleaved,
        f"{name.upper()}_BLOCK": next_power_of_two(size),
    }


def norm_latents(
    problem: LatentsProblem,
    slots: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor | None,
    entry: Latent,
    query: Latent | None,
    key: Latent | None,
) -> NormedLatents:
    assert entry.cache is not None
    out = NormedLatents(
        entry=entry.values.new_empty(entry.values.shape),
        query=query.values.new_empty(query.values.shape) if query else None,
        key=key.values.new_empty(key.values.shape) if key else None,
    )
    key_cache = key.cache if key else None
    key_format = problem.key_write.format if problem.key_write else None
    launch(
        _norm_latents,
        (len(slots), 1 + bool(query) + bool(key)),
        problem.device,
        slots,
        positions,
        cos_sin_cache,
        **_arguments("entry", problem.entry, entry, out.entry),
        **_arguments("query", problem.query, query, out.query),
        **_arguments("key", problem.key, key, out.key),
        entry_cache=entry.cache,
        entry_page_stride=entry.cache.stride(0),
        key_cache=key_cache,
        key_page_stride=None if key_cache is None else key_cache.stride(0),
        KEY_FORMAT=key_format.name if key_format else None,
        PAGE_SIZE=problem.write.page_size,
        **entry_constants(problem.write.entry),
        num_warps=_WARPS,
    )
    return out
