# SPDX-License-Identifier: Apache-2.0
"""The steps of the norm and of RoPE, for both Triton kernels, which differ in how a program holds a head.

`fused.py` holds it whole, which admits any pairing. `fused_qkv.py` holds it as two halves, which reads no
value twice but admits only the pairs of GQA.
"""

import triton.language as tl

from hostler_kernels.runtime.jit import kernel


@kernel()
def inverse_rms(squares: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    """Returns [heads, 1]. Each row of `squares` sums to that of the squares of a head's SIZE values."""
    return tl.rsqrt(tl.sum(squares, 1) / SIZE + EPSILON)[:, None]


@kernel()
def load_cos_sin(
    cos_sin_cache: tl.tensor,
    position: tl.tensor,
    pairs: tl.tensor,
    mask: tl.tensor | None,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the cosine and sine of each pair's angle, under a RoPE of SIZE values. A masked angle is 0."""
    cos_ptrs = cos_sin_cache + position.to(tl.int64) * SIZE + pairs
    cos = tl.load(cos_ptrs, mask, None if mask is None else 1)
    sin = tl.load(cos_ptrs + SIZE // 2, mask, None if mask is None else 0)
    return cos, sin


@kernel()
def rotate(
    values: tl.tensor, partners: tl.tensor, cos: tl.tensor, sin: tl.tensor, sign: tl.tensor
) -> tl.tensor:
    """Rotates one value of each pair. `sign` is -1 for a pair's first value, and 1 for its second."""
    return values * cos + partners * sin * sign


@kernel()
def find_partners(
    dims: tl.tensor, OFFSET: tl.constexpr, SIZE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For RoPE of SIZE values from OFFSET on: whether it covers each dim, its partner, pair and sign."""
    in_rope = (dims >= OFFSET) & (dims < OFFSET + SIZE)
    within = tl.where(in_rope, dims - OFFSET, 0)
    is_second = within % 2 if INTERLEAVED else within // (SIZE // 2)
    pair = within // 2 if INTERLEAVED else within % (SIZE // 2)
    # ptxas 12.8 miscompiles one lane in eight if a neighbour is found by adding 1 or -1.
    partners = OFFSET + ((dims - OFFSET) ^ 1) if INTERLEAVED else dims + (1 - 2 * is_second) * (SIZE // 2)
    return in_rope, partners, pair, 2 * is_second - 1
