# SPDX-License-Identifier: Apache-2.0
"""The routes of the model's ends."""

from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.model_ends import reference
from hostler_kernels.ops.model_ends.reference import BestLogitsProblem, EndNormProblem, LogitsProblem
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu


def _join_example(problem: EndNormProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    size = problem.norm.size
    return rng.normal(tokens, size), rng.normal(tokens, size, scale=3), rng.normal(size), rng.normal(size)


def _mean_example(problem: EndNormProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    return rng.normal(tokens, problem.streams, problem.norm.size), rng.normal(problem.norm.size)


def _logits_example(problem: LogitsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    parts = rng.normal(problem.ranks, tokens, problem.width, scale=20, dtype=torch.float32)
    return parts.transpose(0, 1), parts.new_zeros(tokens, problem.ranks * problem.width)


def _offer_example(problem: BestLogitsProblem, tokens: int, rng: RandomInputs) -> tuple[Tensor, Tensor]:
    shard = rng.normal(tokens, problem.width, dtype=torch.float32)
    return shard, shard.topk(problem.count).indices.int()


def _spread_example(problem: BestLogitsProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    offers = reference.offer_logits(problem, *_offer_example(problem, problem.ranks * tokens, rng))
    out = offers.new_zeros(tokens, problem.ranks * problem.width, dtype=torch.float32)
    return offers.view(problem.ranks, tokens, -1).transpose(0, 1), out


def _load_offer() -> Implementation:
    from hostler_kernels.ops.model_ends.fused import offer_logits

    return offer_logits


def _load_spread() -> Implementation:
    from hostler_kernels.ops.model_ends.fused import spread_logits

    return spread_logits


def _load_join() -> Implementation:
    from hostler_kernels.ops.model_ends.fused import join_norms

    return join_norms


def _load_mean() -> Implementation:
    from hostler_kernels.ops.model_ends.fused import mean_norm

    return mean_norm


def _load_logits() -> Implementation:
    from hostler_kernels.ops.model_ends.fused import place_logits

    return place_logits


JOIN_NORMS = Operator(
    "join_norms",
    reference.join_norms,
    routes=(Route[EndNormProblem]("stage.draft-join", _load_join, needs_gpu, batch_invariant=True),),
    example=_join_example,
    is_stage=True,
)
MEAN_NORM = Operator(
    "mean_norm",
    reference.mean_norm,
    routes=(Route[EndNormProblem]("stage.mean-norm", _load_mean, needs_gpu, batch_invariant=True),),
    example=_mean_example,
    is_stage=True,
)
PLACE_LOGITS = Operator(
    "place_logits",
    reference.place_logits,
    routes=(Route[LogitsProblem]("logits.place", _load_logits, needs_gpu, batch_invariant=True),),
    example=_logits_example,
    writes=(1,),
)
OFFER_LOGITS = Operator(
    "offer_logits",
    reference.offer_logits,
    routes=(Route[BestLogitsProblem]("logits.offer", _load_offer, needs_gpu, batch_invariant=True),),
    example=_offer_example,
)
SPREAD_LOGITS = Operator(
    "spread_logits",
    reference.spread_logits,
    routes=(Route[BestLogitsProblem]("logits.spread", _load_spread, needs_gpu, batch_invariant=True),),
    example=_spread_example,
    writes=(1,),
)
