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
