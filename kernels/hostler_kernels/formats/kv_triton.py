# SPDX-License-Identifier: Apache-2.0
"""Reads and writes the pages of kv.py in Triton, bit for bit as it does."""

import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from hostler_kernels.formats.scaled_triton import decode_top_code
from hostler_kernels.runtime.jit import kernel


@kernel()
def _plane_pointers(
    page_ptrs: tl.tensor,
    offsets: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns pointers to each token's codes, its group scales and its own scale."""
    CODE_BYTES: tl.constexpr = HEAD_DIM if FORMAT == "fp8" else HEAD_DIM // 2
    GROUPS: tl.constexpr = 0 if FORMAT == "fp8" else HEAD_DIM // 16
    return (
        page_ptrs + offsets * CODE_BYTES,
        page_ptrs + PAGE_SIZE * CODE_BYTES + offsets * GROUPS,
        page_ptrs + PAGE_SIZE * (CODE_BYTES + GROUPS) + offsets * 4,
    )


@kernel()
def _decode_e4m3(codes: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        values = decode_top_code(codes.to(tl.int32) << 8, 8)
    return values


@kernel()
def read_vectors(
    codes: tl.tensor,
    group_scales: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Dequantizes one vector for each pointer, as [vectors, BLOCK_DIM] in float32."""
    CODE_BYTES: tl.constexpr = HEAD_DIM if FORMAT == "fp8" else HEAD_DIM // 2
    columns = tl.arange(0, BLOCK_DIM if FORMAT == "fp8" else BLOCK_DIM // 2)[None, :]
    words = tl.load(codes[:, None] + columns, mask[:, None] & (columns < CODE_BYTES), 0)
    if FORMAT == "fp8":
        values = _decode_e4m3(words)
    else:
        words = words.to(tl.int32)
        groups = tl.arange(0, BLOCK_DIM // 16)[None, :]
        factors = tl.load(group_scales[:, None] + groups, mask[:, None] & (groups < HEAD_DIM // 16), 0).to(
            tl.int32
        )
        pairs = tl.join(decode_top_code(words << 12, 4), decode_top_code(words << 8, 4))
        grouped = (
            tl.reshape(pairs, [mask.shape[0], BLOCK_DIM // 16, 16])
            * decode_top_code(factors << 8, 8)[:, :, None]
        )
        values = tl.reshape(grouped, [mask.shape[0], BLOCK_DIM])
    return values * tl.load(scales.to(tl.pointer_type(tl.float32)), mask, 0)[:, None]


@kernel()
def read_kv(
    page_ptrs: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Returns [tokens, BLOCK_DIM]: from each page, the key or value at its offset."""
    if FORMAT is None:
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        entries = tl.load(
            (page_ptrs + offsets * HEAD_DIM)[:, None] + dims, mask[:, None] & (dims < HEAD_DIM), 0
        )
    else:
        codes, group_scales, scales = _plane_pointers(page_ptrs, offsets, FORMAT, HEAD_DIM, PAGE_SIZE)
        entries = read_vectors(codes, group_scales, scales, mask, FORMAT, HEAD_DIM, BLOCK_DIM)
    return entries


@kernel()
def _ratio(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    values, scale = tl.broadcast(values, scale)
    return tl.where(scale > 0, tl.div_rn(values, tl.where(scale > 0, scale, 1.0)), 0.0)


@kernel()
def encode_small_floats(values: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest E4M3 or E2M1 code. A tie goes to the even one."""
    DROPPED: tl.constexpr = 20 if BITS == 8 else 22
    size = tl.minimum(tl.abs(values), 448.0 if BITS == 8 else 6.0)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED
    normal = rounded - (120 << 3 if BITS == 8 else 126 << 1)
    # In this sum, one step of the subnormal codes is the last bit.
    small = (size + (2.0**14 if BITS == 8 else 2.0**22)).to(tl.int32, bitcast=True) & 15
    sign = values.to(tl.int32, bitcast=True) >> 31 & 1 << BITS - 1
    return tl.where(size < (2.0**-6 if BITS == 8 else 1.0), small, normal) | sign


@kernel()
def write_vectors(
    code_ptrs: tl.tensor,
    group_scale_ptrs: tl.tensor,
    scale_ptrs: tl.tensor,
    mask: tl.tensor,
    vectors: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Quantizes and stores `vectors`, which is [vectors, BLOCK_DIM] in float32 with zeros past HEAD_DIM."""
    COUNT: tl.constexpr = vectors.shape[0]
    BLOCK_DIM: tl.constexpr = vectors.shape[1]
    CODE_BYTES: tl.constexpr = HEAD_DIM if FORMAT == "fp8" else HEAD_DIM // 2
    largest = tl.max(tl.abs(vectors), 1)
    if FORMAT == "fp8":
        scale = tl.div_rn(largest, tl.full([COUNT], 448.0, tl.float32))
        codes = encode_small_floats(_ratio(vectors, scale[:, None]), 8)
    else:
        scale = largest * (1 / 2688)
        grouped = tl.reshape(vectors, [COUNT, BLOCK_DIM // 16, 16])
        group_scales = encode_small_floats(_ratio(tl.max(tl.abs(grouped), 2), 6 * scale[:, None]), 8)
        halves = encode_small_floats(
            _ratio(grouped, (decode_top_code(group_scales << 8, 8) * scale[:, None])[:, :, None]), 4
        )
        even, odd = tl.split(tl.reshape(halves, [COUNT, BLOCK_DIM // 2, 2]))
        codes = even | odd << 4
        groups = tl.arange(0, BLOCK_DIM // 16)[None, :]
        tl.store(
            group_scale_ptrs[:, None] + groups,
            group_scales.to(tl.uint8),
            mask[:, None] & (groups < HEAD_DIM // 16),
        )
    columns = tl.arange(0, codes.shape[1])[None, :]
    tl.store(code_ptrs[:, None] + columns, codes.to(tl.uint8), mask[:, None] & (columns < CODE_BYTES))
    tl.store(scale_ptrs.to(tl.pointer_type(tl.float32)), scale, mask)


@kernel()
def write_kv(
    page_ptrs: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    vectors: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Quantizes one token's vectors into their pages, at its offset."""
    codes, group_scales, scales = _plane_pointers(page_ptrs, offset, FORMAT, HEAD_DIM, PAGE_SIZE)
    write_vectors(codes, group_scales, scales, mask, vectors, FORMAT, HEAD_DIM)
