# SPDX-License-Identifier: Apache-2.0
"""Reads and writes the slabs of kv.py in Triton, bit for bit as it does. No instruction needs sm_89."""

import triton.language as tl

from hostler_kernels.formats.decoders import top_code
from hostler_kernels.jit import kernel


@kernel()
def _vector_scales(
    slabs: tl.tensor, FORMAT: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    return (slabs + PAGE * (DIM if FORMAT == "fp8" else DIM // 2 + DIM // 16)).to(tl.pointer_type(tl.float32))


@kernel()
def read_entries(
    slabs: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """A row in float32 for each slab, from the token at its place."""
    WIDTH: tl.constexpr = DIM if FORMAT == "fp8" else DIM // 2
    steps = tl.arange(0, BLOCK_DIM if FORMAT == "fp8" else BLOCK_DIM // 2)[None, :]
    codes = tl.load((slabs + places * WIDTH)[:, None] + steps, live[:, None] & (steps < WIDTH), 0).to(
        tl.int32
    )
    if FORMAT == "fp8":
        values = top_code(codes << 8, 8)
    else:
        groups = tl.arange(0, BLOCK_DIM // 16)[None, :]
        own = (slabs + PAGE * WIDTH + places * (DIM // 16))[:, None] + groups
        scales = top_code(tl.load(own, live[:, None] & (groups < DIM // 16), 0).to(tl.int32) << 8, 8)
        pairs = tl.join(top_code(codes << 12, 4), top_code(codes << 8, 4))
        grouped = tl.reshape(pairs, [places.shape[0], BLOCK_DIM // 16, 16]) * scales[:, :, None]
        values = tl.reshape(grouped, [places.shape[0], BLOCK_DIM])
    return values * tl.load(_vector_scales(slabs, FORMAT, DIM, PAGE) + places, live, 0)[:, None]


@kernel()
def _ratio(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    values, scale = tl.broadcast(values, scale)
    return tl.where(scale > 0, tl.div_rn(values, tl.where(scale > 0, scale, 1.0)), 0.0)


@kernel()
def _code(values: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The nearest E4M3 or E2M1 code, or of two, the even one."""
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
def write_entries(
    slabs: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    vectors: tl.tensor,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """`vectors` has a row in float32 for each slab, with zeros past DIM."""
    COUNT: tl.constexpr = vectors.shape[0]
    BLOCK_DIM: tl.constexpr = vectors.shape[1]
    WIDTH: tl.constexpr = DIM if FORMAT == "fp8" else DIM // 2
    largest = tl.max(tl.abs(vectors), 1)
    if FORMAT == "fp8":
        scale = tl.div_rn(largest, tl.full([COUNT], 448.0, tl.float32))
        codes = _code(_ratio(vectors, scale[:, None]), 8)
    else:
        scale = largest * (1 / 2688)
        grouped = tl.reshape(vectors, [COUNT, BLOCK_DIM // 16, 16])
        group_scales = _code(_ratio(tl.max(tl.abs(grouped), 2), 6 * scale[:, None]), 8)
        halves = _code(_ratio(grouped, (top_code(group_scales << 8, 8) * scale[:, None])[:, :, None]), 4)
        even, odd = tl.split(tl.reshape(halves, [COUNT, BLOCK_DIM // 2, 2]))
        codes = even | odd << 4
        groups = tl.arange(0, BLOCK_DIM // 16)[None, :]
        own = (slabs + PAGE * WIDTH + place * (DIM // 16))[:, None] + groups
        tl.store(own, group_scales.to(tl.uint8), live[:, None] & (groups < DIM // 16))
    steps = tl.arange(0, codes.shape[1])[None, :]
    tl.store((slabs + place * WIDTH)[:, None] + steps, codes.to(tl.uint8), live[:, None] & (steps < WIDTH))
    tl.store(_vector_scales(slabs, FORMAT, DIM, PAGE) + place, scale, live)
