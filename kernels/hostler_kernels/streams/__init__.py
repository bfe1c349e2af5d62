# SPDX-License-Identifier: Apache-2.0
"""The weights by which a sublayer reads, feeds and mixes several residual streams.

A token's scores are those for reading, for feeding and for mixing, in float32. The mixing matrix is made
doubly stochastic by Sinkhorn's rounds; entry (i, j) takes stream i to stream j.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.draw import Draw
from hostler_kernels.routes import Operator, Problem, Route, needs_gpu


@dataclass(frozen=True)
class StreamsProblem(Problem):
    streams: int
    rounds: int
    epsilon: float


def reference(problem: StreamsProblem, scores: Tensor, scales: Tensor, bases: Tensor) -> tuple[Tensor, ...]:
    count, epsilon = problem.streams, problem.epsilon
    parts = zip(
        scores.split([count, count, count**2], 1), scales, bases.split([count, count, count**2]), strict=True
    )
    reading, feeding, mixing = (own * scale + base for own, scale, base in parts)
    mixing = mixing.unflatten(1, (count, count)).softmax(-1) + epsilon
    for axis in [1, *[2, 1] * (problem.rounds - 1)]:
        mixing = mixing / (mixing.sum(axis, keepdim=True) + epsilon)
    return reading.sigmoid() + epsilon, 2 * feeding.sigmoid(), mixing


def _example(problem: StreamsProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    size = problem.streams * (2 + problem.streams)
    return tuple(draw.normal(*shape, dtype=torch.float32) for shape in ((rows, size), (3,), (size,)))


STREAM_WEIGHTS = Operator[StreamsProblem](
    "stream_weights",
    reference,
    (Route("streams.sinkhorn", f"{__name__}.sinkhorn:weigh", needs_gpu, batch_invariant=True),),
    _example,
)
