# SPDX-License-Identifier: Apache-2.0
"""Split-KV: cuts a token's keys to fill the device, and merges the parts."""

from typing import NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.merge import merge_by_lse
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.jit import kernel
from hostler_kernels.runtime.rounding import ceil_div, next_power_of_two

_MIN_SPLIT_SIZE = 64
_WIDE_HEAD = 512


@kernel()
def store_split(
    partials: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    head_mask: tl.tensor,
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Normalizes one split's results, and stores them as values FIRST to FIRST + COUNT of each head.

    The last axis of the calling kernel's grid is the split.
    """
    result_ids = heads * tl.num_programs(2) + tl.program_id(2)
    row_sum = tl.where(row_sum == 0, 1, row_sum)
    dims = tl.arange(0, acc.shape[1])[None, :]
    tl.store(
        partials + result_ids[:, None] * DIM + FIRST + dims,
        acc / row_sum[:, None],
        head_mask[:, None] & (dims < COUNT),
    )
    if lse is not None:
        tl.store(lse + result_ids, row_max + tl.log2(row_sum), head_mask)


class Splits(NamedTuple):
    """How each token's keys are split, and where the splits' results go."""

    size: int  # keys in one split
    num_splits: int
    out: Tensor  # [tokens, heads, dim]
    partials: Tensor  # [tokens, heads, splits, dim] in float32; with one split, `out` itself
    lse: Tensor | None  # [tokens, heads, splits]

    @classmethod
    def plan(cls, device: Device, out: Tensor, *, programs_per_token: int, num_keys: int) -> Self:
        """Splits the keys until each SM has two programs."""
        programs = next_power_of_two(len(out)) * programs_per_token
        wanted = min(32, max(1, 2 * device.num_sms // programs))
        size = ceil_div(ceil_div(num_keys, wanted), _MIN_SPLIT_SIZE) * _MIN_SPLIT_SIZE
        return cls.into(out, ceil_div(num_keys, size), size)

    @classmethod
    def into(cls, out: Tensor, num_splits: int, size: int = 0) -> Self:
        """Makes room for that many splits. With no `size`, the kernel sizes them."""
        if num_splits == 1:
            return cls(size, 1, out, partials=out, lse=None)
        lse = out.new_empty(*out.shape[:2], num_splits, dtype=torch.float32)
        return cls(size, num_splits, out, partials=lse.new_empty(*lse.shape, out.shape[2]), lse=lse)

    def merge(self, device: Device, out_lse: Tensor | None = None) -> Tensor:
        """Merges the splits into `out`, and returns it. `out_lse`, [tokens, heads], takes the merged LSE."""
        if self.num_splits > 1:
            assert self.lse is not None
            block_dim, warps = 128, 4
            if self.out.shape[2] >= _WIDE_HEAD and self.num_splits <= 16:  # A lane then holds every split.
                block_dim, warps = (_WIDE_HEAD, 4) if self.num_splits <= 8 else (128, 1)
            merge_by_lse(
                device,
                self.partials,
                self.lse,
                self.out,
                block_dim=block_dim,
                num_warps=warps,
                out_lse=out_lse,
            )
        return self.out
