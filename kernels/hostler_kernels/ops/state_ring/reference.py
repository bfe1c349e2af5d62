# SPDX-License-Identifier: Apache-2.0
"""A causal conv1d and a pooling compressor, which read each token's last few, and the ring that keeps those.

An earlier token lies among the step's own `values`, [tokens, width], or else in its request's ring. A ring is
[requests, length, width], and holds a position at its remainder by the length. It is longer than any reader
looks back by more than the drafts, so a rejected draft overwrites nothing that is still needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from hostler_kernels.runtime.batch import NO_SAVE, TokenMetadata
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class RingProblem(Problem):
    width: int
    length: int
    holds_bytes: bool = False  # as for quantized MLA entries


@dataclass(frozen=True)
class ConvolutionProblem(Problem):
    width: int
    length: int  # of the ring
    kernel_size: int
    dilation: int
    passthrough: int = 0  # columns after the convolved ones, which come out unchanged
    appends: tuple[int, ...] = ()  # the widths of one or two tensors of their own that those come in


@dataclass(frozen=True)
class PoolProblem(Problem):
    """Pools each group of `ratio` tokens into one entry of `size` values."""

    size: int
    length: int  # of the ring
    ratio: int
    # A token has values and then gates, whose softmax weighs each channel. Otherwise the entry is the mean.
    gated: bool = False
    # Values and gates are twice as wide, and their first halves go to the next group.
    overlaps: bool = False

    @property
    def width(self) -> int:
        return self.size * (1 + self.gated) * (1 + self.overlaps)


def gather_history(
    values: Tensor,
    ring: Tensor,
    metadata: TokenMetadata,
    distances: Sequence[int],
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns [tokens, distances, width]: what lies that far before each token, or before each of `tokens`.

    It also returns [tokens, distances]: whether there is such a token.
    Where there is none, the values are zero.
    """
    back = torch.tensor(distances, device=values.device)
    indices = (torch.arange(len(values), device=values.device) if tokens is None else tokens)[:, None]
    requests = metadata.requests[indices]
    positions = metadata.positions[indices] - back
    exists = (positions >= 0) & (requests >= 0)
    is_in_step = back <= metadata.before[indices]
    from_ring = ring[requests, positions % ring.shape[1]]
    history = values[(indices - back).clamp(min=0)].where(is_in_step[..., None], from_ring)
    return history.masked_fill(~exists[..., None], 0), exists


def ring_update(
    problem: RingProblem, values: Tensor, ring: Tensor, metadata: TokenMetadata, save_ends: Tensor | None
) -> None:
    """Stores each chunk's last tokens in its ring. It must follow the step's last read of that ring.

    For each of `save_ends` (see batch.py), a spare row gets the ring of a chunk that ended there.
    """
    if save_ends is not None:
        last_tokens = save_ends[save_ends != NO_SAVE].long() - 1
        history, _ = gather_history(values, ring, metadata, range(problem.length), last_tokens)
        back = torch.arange(problem.length, device=ring.device)
        rows = -1 - torch.arange(len(last_tokens), device=ring.device)
        ring[rows[:, None], (metadata.positions[last_tokens, None] - back) % problem.length] = history
    kept = (metadata.requests >= 0) & (metadata.after < problem.length)
    ring[metadata.requests[kept], metadata.positions[kept] % problem.length] = values[kept]


def causal_conv1d(
    problem: ConvolutionProblem,
    values: Tensor,
    ring: Tensor,
    metadata: TokenMetadata,
    weight: Tensor,
    appended: tuple[Tensor, ...] = (),
) -> Tensor:
    """A depthwise causal convolution and then SiLU. `weight` is [width, 1, kernel_size].

    `appended` has a [tokens, width] for each width that the problem appends, whose rows may lie apart.
    """
    values, passthrough = torch.cat([values, *appended], 1).split([problem.width, problem.passthrough], 1)
    total = torch.zeros_like(values, dtype=torch.float32)
    for tap in range(problem.kernel_size):
        earlier, _ = gather_history(
            values, ring, metadata, [(problem.kernel_size - 1 - tap) * problem.dilation]
        )
        total += earlier[:, 0].float() * weight[:, 0, tap]
    return torch.cat([silu(total).to(problem.dtype), passthrough], 1)


def pool(
    problem: PoolProblem, values: Tensor, ring: Tensor, metadata: TokenMetadata, bias: Tensor | None
) -> Tensor:
    """Returns [tokens, size]: a group's entry at the token that completes it, and zeros at the others.

    `bias`, [ratio, width / 2], is added to the gates by their token's index in the group.
    """
    ratio = problem.ratio
    out = values.new_zeros(len(values), problem.size)
    (ends,) = torch.where(((metadata.positions + 1) % ratio == 0) & (metadata.requests >= 0))
    groups, exists = gather_history(values, ring, metadata, range(ratio * (1 + problem.overlaps))[::-1], ends)
    if bias is None:
        out[ends] = groups.float().mean(1).to(out)
        return out
    parts, gates = groups.float().chunk(2, -1)
    gates = (gates + bias.repeat(1 + problem.overlaps, 1)).masked_fill(~exists[..., None], -torch.inf)
    if problem.overlaps:
        parts, gates = (
            torch.cat([each[:, :ratio, : problem.size], each[:, ratio:, problem.size :]], 1)
            for each in (parts, gates)
        )
    out[ends] = (parts * gates.softmax(1)).sum(1).to(out)
    return out
