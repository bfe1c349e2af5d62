# SPDX-License-Identifier: Apache-2.0
"""The routes of the indexer."""

from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.attention.indexer import quadpair, reference
from hostler_kernels.ops.attention.indexer.reference import ScoringProblem, TopKProblem
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu, needs_tensor_cores

_EXAMPLE_REQUESTS = 3


def _scores_contract(problem: ScoringProblem) -> str | None:
    if problem.heads > 128 or problem.head_dim > 256:
        return "needs at most 128 heads of 256"
    return needs_tensor_cores(problem)


def _random_requests(
    tokens: int, longest: int, page_size: int, rng: RandomInputs
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a block table, each token's request and its visible entries. Every ninth token is padding."""
    num_blocks = ceil_div(longest, page_size)
    visible = rng.integers(1, longest, tokens)
    visible[0] = longest
    visible[2::9] = 0
    requests = rng.integers(0, _EXAMPLE_REQUESTS, tokens).masked_fill(visible == 0, -1)
    return rng.permutation(_EXAMPLE_REQUESTS * num_blocks).view(-1, num_blocks), requests, visible


def _scores_example(problem: ScoringProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    block_table, requests, visible = _random_requests(tokens, 333, problem.page_size, rng)
    keys = rng.normal(block_table.numel(), 1, problem.page_size, problem.head_dim)
    queries = rng.normal(tokens, problem.heads, problem.head_dim)
    weights = rng.normal(tokens, problem.heads + 3)[:, : problem.heads]
    out = rng.normal(tokens, 341, dtype=torch.float32)
    cache = problem.format.paged(keys) if problem.format else keys
    return queries, weights, out, cache, block_table, requests, visible


def _topk_example(problem: TopKProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    longest = 2 * problem.top_k + 75
    scores = rng.normal(tokens, longest + 3, dtype=torch.float32)
    scores[::3] = scores[::3].round()  # ties, some of them between the two zeros
    scores[1::6] = 0
    scores[4::6] = torch.arange(longest + 3, device=scores.device)
    return scores, *_random_requests(tokens, longest, problem.page_size, rng)


def _load_scores() -> Implementation:
    from hostler_kernels.ops.attention.indexer.scores import index_scores

    return index_scores


def _load_radix() -> Implementation:
    from hostler_kernels.ops.attention.indexer.radix import index_topk

    return index_topk


INDEX_SCORES = Operator(
    "index_scores",
    reference.index_scores,
    routes=(
        Route("indexer.scores", _load_scores, _scores_contract),
        Route("indexer.qpn-scores", lambda: quadpair.index_scores, quadpair.scores_contract),
    ),
    example=_scores_example,
    writes=(2,),
    reference_captures=False,
)
INDEX_TOPK = Operator(
    "index_choice",
    reference.index_topk,
    routes=(Route[TopKProblem]("indexer.radix", _load_radix, needs_gpu, batch_invariant=True),),
    example=_topk_example,
    reference_captures=False,
)
