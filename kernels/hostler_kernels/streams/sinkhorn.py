# SPDX-License-Identifier: Apache-2.0
"""One warp takes one token, and keeps its matrix in registers through every round. Bound by the launch."""

import triton.language as tl
from torch import Tensor

from hostler_kernels.jit import await_inputs, kernel, launch, next_power_of_two
from hostler_kernels.streams import StreamsProblem


@kernel()
def _scaled(
    scores: tl.tensor, scale: tl.tensor, bases: tl.tensor, places: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return tl.load(scores + places, live, 0) * tl.load(scale) + tl.load(bases + places, live, 0)


@kernel()
def _weigh(
    all_scores: tl.tensor,
    scales: tl.tensor,
    bases: tl.tensor,
    reading: tl.tensor,
    feeding: tl.tensor,
    mixing: tl.tensor,
    COUNT: tl.constexpr,
    ROUNDS: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores, live = all_scores + token * COUNT * (2 + COUNT), each < COUNT
    await_inputs(OVERLAP)
    tl.store(
        reading + token * COUNT + each, tl.sigmoid(_scaled(scores, scales, bases, each, live)) + EPSILON, live
    )
    tl.store(
        feeding + token * COUNT + each,
        2 * tl.sigmoid(_scaled(scores, scales + 1, bases, COUNT + each, live)),
        live,
    )
    pairs, both = each[:, None] * COUNT + each[None, :], live[:, None] & live[None, :]
    matrix = tl.where(
        live[None, :], _scaled(scores, scales + 2, bases, 2 * COUNT + pairs, both), float("-inf")
    )
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(both, matrix / tl.sum(matrix, 1)[:, None] + EPSILON, 0)
    matrix /= tl.sum(matrix, 0)[None, :] + EPSILON
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + EPSILON
        matrix /= tl.sum(matrix, 0)[None, :] + EPSILON
    tl.store(mixing + token * COUNT * COUNT + pairs, matrix, both)


def weigh(problem: StreamsProblem, scores: Tensor, scales: Tensor, bases: Tensor) -> tuple[Tensor, ...]:
    rows, count = len(scores), problem.streams
    results = tuple(scores.new_empty(rows, *[count] * axes) for axes in (1, 1, 2))
    sizes = {
        "COUNT": count,
        "ROUNDS": problem.rounds,
        "EPSILON": problem.epsilon,
        "BLOCK": next_power_of_two(count),
    }
    launch(_weigh, (rows,), problem.device, scores, scales, bases, *results, **sizes, num_warps=1)
    return results
