# SPDX-License-Identifier: Apache-2.0
"""Picks each token's experts from the router's float32 scores, with their softmax shares.

Of equal scores the lower expert wins. Whatever the scores, a token's experts exist and differ.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.draw import Draw
from hostler_kernels.routes import Operator, Problem, Route, needs_gpu


@dataclass(frozen=True)
class RoutingProblem(Problem):
    experts: int
    top_k: int
    renormalize: bool


def reference(problem: RoutingProblem, scores: Tensor) -> tuple[Tensor, Tensor]:
    chosen = scores.argsort(dim=-1, descending=True, stable=True)[:, : problem.top_k]
    shares = scores.softmax(-1).gather(-1, chosen)
    return chosen.int().contiguous(), shares / shares.sum(-1, keepdim=True) if problem.renormalize else shares


def _example(problem: RoutingProblem, rows: int, draw: Draw) -> tuple[Any, ...]:
    scores = draw.normal(rows, problem.experts, scale=2, dtype=torch.float32)
    scores[1::4] = scores[1::4].round() + 0.5  # ties
    return (scores,)


ROUTING = Operator[RoutingProblem](
    "routing",
    reference,
    (Route("routing.top-k", f"{__name__}.top_k:route", needs_gpu, batch_invariant=True),),
    _example,
)
