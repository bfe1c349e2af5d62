# SPDX-License-Identifier: Apache-2.0
"""The routes of the ring's update, the causal conv1d and the pooling."""

import itertools
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.state_ring import reference
from hostler_kernels.ops.state_ring.reference import ConvolutionProblem, PoolProblem, RingProblem
from hostler_kernels.runtime.batch import NO_SAVE, TokenMetadata
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu

EXAMPLE_SAVES = 4


def random_metadata(tokens: int, longest: int, rng: RandomInputs) -> tuple[TokenMetadata, Tensor]:
    """Returns the metadata and the plan of a step whose sequences start below `longest`.

    Its chunks are one token, one of padding, two tokens, a prompt's start and a later part, if they all fit.
    """
    counts = [1, 1, 2, tokens // 3, tokens - tokens // 3 - 4] if tokens > 8 else [tokens]
    requests = rng.permutation(len(counts)).tolist()
    if len(requests) > 1:
        requests[1] = -1
    starts = [longest - 1, 0, 1, 0, longest // 2 + 1]
    firsts = itertools.accumulate(counts, initial=0)
    plan = [
        [request, first, count, 1, 0] for request, first, count in zip(requests, firsts, counts, strict=False)
    ]
    by_token = [
        (request, start + before, before, count - 1 - before)
        for request, start, count in zip(requests, starts, counts, strict=False)
        for before in range(count)
    ]
    as_tensor = rng.permutation(1).new_tensor  # makes int32 on the generator's device
    return TokenMetadata(*(as_tensor(column) for column in zip(*by_token, strict=True))), as_tensor(plan)


def example_save_ends(tokens: int, like: Tensor) -> Tensor:
    """Returns `save_ends` for a plan of `random_metadata`, with room for EXAMPLE_SAVES.

    One save lies in the prompt's start, and two in the later part, of which one follows its first token.
    """
    later_part = 4 + tokens // 3
    ends = [later_part - 1, later_part + 1, tokens - 1] if tokens > 9 else []
    return like.new_tensor(ends + [NO_SAVE] * (EXAMPLE_SAVES + 1 - len(ends)))


def _random_history(
    width: int, length: int, tokens: int, rng: RandomInputs, passthrough: int = 0
) -> tuple[Tensor, Tensor, TokenMetadata]:
    """Returns a step's values, as a view with a wider stride, a ring, and the tokens' metadata."""
    metadata, plan = random_metadata(tokens, 3 * length, rng)
    values = rng.normal(tokens, width + passthrough + 16)[:, :-16]
    return values, rng.normal(len(plan), length, width), metadata


def _update_example(problem: RingProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    values, ring, metadata = _random_history(problem.width, problem.length, tokens, rng)
    save_ends = example_save_ends(tokens, metadata.positions)
    shape = (len(ring) + EXAMPLE_SAVES, *ring.shape[1:])
    if problem.holds_bytes:
        return rng.bytes(0, 256, *values.shape), rng.bytes(0, 256, *shape), metadata, save_ends
    return values, rng.normal(*shape), metadata, save_ends


def _conv1d_example(problem: ConvolutionProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    history = _random_history(
        problem.width, problem.length, tokens, rng, 0 if problem.appends else problem.passthrough
    )
    weight = rng.normal(problem.width, 1, problem.kernel_size)
    return *history, weight, tuple(rng.normal(tokens, 2 * width)[:, :width] for width in problem.appends)


def _pool_example(problem: PoolProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    bias = rng.normal(problem.ratio, problem.width // 2, dtype=torch.float32) if problem.gated else None
    return *_random_history(problem.width, problem.length, tokens, rng), bias


def _load_update() -> Implementation:
    from hostler_kernels.ops.state_ring.update import ring_update

    return ring_update


def _load_causal_conv1d() -> Implementation:
    from hostler_kernels.ops.state_ring.causal_conv1d import causal_conv1d

    return causal_conv1d


def _load_pool() -> Implementation:
    from hostler_kernels.ops.state_ring.pool import pool

    return pool


RING_UPDATE = Operator(
    "remember",
    reference.ring_update,
    routes=(Route[RingProblem]("recent.remember", _load_update, needs_gpu, batch_invariant=True),),
    example=_update_example,
    writes=(1,),
    reference_captures=False,
)
CAUSAL_CONV1D = Operator(
    "convolution",
    reference.causal_conv1d,
    routes=(
        Route[ConvolutionProblem]("recent.convolve", _load_causal_conv1d, needs_gpu, batch_invariant=True),
    ),
    example=_conv1d_example,
    reference_captures=False,
)
POOL = Operator(
    "pool",
    reference.pool,
    routes=(Route[PoolProblem]("recent.pool", _load_pool, needs_gpu, batch_invariant=True),),
    example=_pool_example,
    reference_captures=False,
)
