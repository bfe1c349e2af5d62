# SPDX-License-Identifier: Apache-2.0
"""Merges the attention results of disjoint sets of keys by their log-sum-exp (LSE), in Triton.

The parts are the splits of split-KV, or the ranks of DCP. A program merges BLOCK_DIM values of one head of
one token. Bound by memory, and for a few tokens by the launch.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.online_softmax import LOWEST_SCORE
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.jit import kernel, launch, pdl_wait
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two


class Strides(NamedTuple):
    """The distances between the parts of a head, and between heads, in the results and in their LSEs."""

    part: int
    head: int
    lse_part: int
    lse_head: int


class SplitsByLength(NamedTuple):
    """The arguments of `split_keys`, for a kernel that leaves the splits past a sequence's end unwritten."""

    lengths: Tensor  # [tokens]
    window: int | None
    min_size: int
    block_keys: int


@kernel()
def split_keys(
    first_length: tl.tensor,
    last_length: tl.tensor,
    num_splits: tl.tensor,
    WINDOW: tl.constexpr,
    MIN_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first key of the first split, and the number of keys in each, in whole tiles.

    The splits serve one request's tokens, whose contexts have from `first_length` to `last_length` keys.
    """
    origin = first_length * 0
    if WINDOW is not None:
        origin = tl.maximum(first_length - WINDOW, 0) // BLOCK_KEYS * BLOCK_KEYS
    size = tl.maximum(tl.cdiv(last_length - origin, num_splits), MIN_SIZE)
    return origin, tl.cdiv(size, BLOCK_KEYS) * BLOCK_KEYS


@kernel("part_stride", "lse_part_stride")
def _merge_by_lse(
    partials: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor | None,
    NUM_PARTS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
    part_stride: tl.tensor | None = None,
    lse_part_stride: tl.tensor | None = None,
    HEAD_STRIDE: tl.constexpr = None,
    LSE_HEAD_STRIDE: tl.constexpr = None,
    lengths: tl.tensor | None = None,
    HEADS: tl.constexpr = None,
    WINDOW: tl.constexpr = None,
    MIN_SPLIT_SIZE: tl.constexpr = None,
    BLOCK_KEYS: tl.constexpr = None,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # counted through all tokens
    parts = tl.arange(0, BLOCK_PARTS)
    dims = tl.arange(0, BLOCK_DIM)
    if BLOCK_DIM < DIM:
        dims += tl.program_id(1) * BLOCK_DIM
    if lengths is None:
        is_written = parts < NUM_PARTS
    else:
        length = tl.load(lengths + tl.program_id(0) // HEADS, volatile=True)
        origin, size = split_keys(length, length, NUM_PARTS, WINDOW, MIN_SPLIT_SIZE, BLOCK_KEYS)
        is_written = origin + parts * size < length
    pdl_wait(PDL)
    if part_stride is None:
        lse_ptrs = lse + head * NUM_PARTS + parts
        starts = partials + (head * NUM_PARTS + parts) * DIM
    else:
        lse_ptrs = lse + parts.to(tl.int64) * lse_part_stride + head * LSE_HEAD_STRIDE
        starts = partials + parts.to(tl.int64) * part_stride + head * HEAD_STRIDE
    # A sequence with no keys has no written split, and must still yield no NaN.
    part_lse = tl.load(lse_ptrs, is_written, float("-inf") if lengths is None else LOWEST_SCORE)
    results = tl.load(starts[:, None] + dims[None, :], is_written[:, None] & (dims < DIM)[None, :], 0)
    weights = tl.exp2(part_lse - tl.max(part_lse))
    merged = tl.sum(results.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
    merged_lse = tl.max(part_lse) + tl.log2(tl.sum(weights))
    tl.store(out + head * DIM + dims, merged, dims < DIM)
    if out_lse is not None:
        tl.store(out_lse + head, merged_lse, tl.program_id(1) == 0)


def merge_by_lse(
    device: Device,
    partials: Tensor,
    lse: Tensor,
    out: Tensor,
    *,
    block_dim: int,
    num_warps: int = 4,
    out_lse: Tensor | None = None,
    strides: Strides | None = None,
    by_length: SplitsByLength | None = None,
) -> None:
    """Fills `out`, [tokens, heads, dim], and `out_lse`, [tokens, heads], with the result over all keys.

    `partials` is [tokens, heads, parts, dim], and `lse` is [tokens, heads, parts] in base 2. Both are
    contiguous, unless `strides` say otherwise.
    """
    tokens, heads, num_parts, dim = partials.shape
    options: dict[str, object] = {}
    if strides:
        options |= {
            "part_stride": strides.part,
            "lse_part_stride": strides.lse_part,
            "HEAD_STRIDE": strides.head,
            "LSE_HEAD_STRIDE": strides.lse_head,
        }
    if by_length:
        options |= {
            "lengths": by_length.lengths,
            "HEADS": heads,
            "WINDOW": by_length.window,
            "MIN_SPLIT_SIZE": by_length.min_size,
            "BLOCK_KEYS": by_length.block_keys,
        }
    launch(
        _merge_by_lse,
        (tokens * heads, ceil_div(dim, block_dim)),
        device,
        partials,
        lse,
        out,
        out_lse,
        NUM_PARTS=num_parts,
        DIM=dim,
        BLOCK_PARTS=next_power_of_two(num_parts),
        BLOCK_DIM=block_dim,
        num_warps=num_warps,
        **options,
    )
