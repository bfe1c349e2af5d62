# SPDX-License-Identifier: Apache-2.0
"""The tokens' places on a rank in Triton. Bound by the launch.

Like the kernels of `token_places`, it takes no part in dependent launch.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from hostler_kernels.ops.attention.dcp.reference import PlacesProblem
from hostler_kernels.runtime.jit import kernel, launch
from hostler_kernels.runtime.rounding import ceil_div

_BLOCK = 512


@kernel("num_tokens")
def _local_places(
    positions: tl.tensor,
    slots: tl.tensor,
    own_slots: tl.tensor,
    lengths: tl.tensor,
    num_tokens: tl.tensor,
    RANK: tl.constexpr,
    WORLD_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tokens < num_tokens
    slot = tl.load(slots + tokens, mask, -1)
    length = tl.where(slot >= 0, tl.load(positions + tokens, mask, 0) + 1, 0)
    is_own = (slot >= 0) & (slot % WORLD_SIZE == RANK)
    tl.store(own_slots + tokens, tl.where(is_own, slot // WORLD_SIZE, -1), mask)
    tl.store(lengths + tokens, (length + (WORLD_SIZE - 1 - RANK)) // WORLD_SIZE // RATIO, mask)


def local_places(problem: PlacesProblem, positions: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    own_slots = torch.empty_like(slots)
    lengths = torch.empty_like(positions)
    launch(
        _local_places,
        (ceil_div(len(positions), _BLOCK),),
        replace(problem.device, allows_pdl=False),
        positions,
        slots,
        own_slots,
        lengths,
        num_tokens=len(positions),
        RANK=problem.rank,
        WORLD_SIZE=problem.world_size,
        RATIO=problem.ratio,
        BLOCK=_BLOCK,
    )
    return own_slots, lengths
