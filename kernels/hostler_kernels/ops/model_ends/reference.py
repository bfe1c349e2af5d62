# SPDX-License-Identifier: Apache-2.0
"""The draft layer's input, the streams' final norm, and the logits' last pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.ops.norm_rope.reference import Norm, NormRopeProblem, norm_rope
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class EndNormProblem(Problem):
    norm: Norm  # an RMSNorm of the hidden size
    streams: int = 1


@dataclass(frozen=True)
class LogitsProblem(Problem):
    ranks: int
    width: int  # of each rank's part of the vocabulary
    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class BestLogitsProblem(Problem):
    ranks: int
    width: int  # of each rank's part of the vocabulary
    count: int  # of each rank's candidates


def _normed(problem: EndNormProblem, x: Tensor, weight: Tensor) -> Tensor:
    part = NormRopeProblem(problem.device, problem.dtype, 1, problem.norm.size, problem.norm, rope=None)
    return norm_rope(part, x[:, None], weight, None, None, None, None)[:, 0]


def join_norms(
    problem: EndNormProblem, first: Tensor, second: Tensor, first_weight: Tensor, second_weight: Tensor
) -> Tensor:
    """Norms two of [tokens, hidden size], and returns them side by side."""
    return torch.cat([_normed(problem, first, first_weight), _normed(problem, second, second_weight)], 1)


def mean_norm(problem: EndNormProblem, streams: Tensor, weight: Tensor) -> Tensor:
    """[tokens, streams, hidden size] -> [tokens, hidden size]: the norm of the streams' mean."""
    return _normed(problem, streams.mean(1), weight)


def place_logits(problem: LogitsProblem, parts: Tensor, out: Tensor) -> None:
    """Fills [tokens, ranks x width] with cap x tanh(scale x logit / cap), or with no cap scale x logit.

    `parts` is [tokens, ranks, width] in float32, and lies as an all-gather leaves it: rank after rank.
    """
    scale = problem.scale
    if problem.cap:
        parts, scale = (parts * (scale / problem.cap)).tanh_(), problem.cap
    torch.mul(parts, scale, out=out.view(parts.shape))


def offer_logits(problem: BestLogitsProblem, shard: Tensor, best: Tensor) -> Tensor:
    """Returns int32 [tokens, 2 x count]: the bits of the logits at `best` in `shard`, and then `best`."""
    return torch.cat([shard.gather(1, best.long()).view(torch.int32), best], 1)


def spread_logits(problem: BestLogitsProblem, offers: Tensor, out: Tensor) -> None:
    """Fills [tokens, ranks x width] with the offers, and the rest with -inf.

    `offers` is [tokens, ranks, 2 x count], and lies rank after rank.
    """
    bits, tokens = offers.chunk(2, 2)
    indices = tokens.long().clamp_(min=0)  # a collective that gave up leaves negative ones
    out.fill_(-torch.inf).view(len(out), problem.ranks, -1).scatter_(2, indices, bits.view(torch.float32))
