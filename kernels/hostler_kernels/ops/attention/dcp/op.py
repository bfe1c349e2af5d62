# SPDX-License-Identifier: Apache-2.0
"""The routes of decode context parallelism (DCP)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hostler_kernels.ops.attention.dcp import reference
from hostler_kernels.ops.attention.dcp.reference import (
    DistributedTopKProblem,
    MergeProblem,
    PagesProblem,
    PlacesProblem,
)
from hostler_kernels.ops.attention.mla.reference import EMPTY_LSE
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu


def _global_topk_contract(problem: DistributedTopKProblem) -> str | None:
    return (
        "needs at most 32,768 candidates"
        if problem.world_size * problem.top_k > 2**15
        else needs_gpu(problem)
    )


def _pack_example(problem: DistributedTopKProblem, tokens: int, rng: RandomInputs) -> tuple[Tensor, Tensor]:
    scores = rng.normal(tokens, 2 * problem.top_k, dtype=torch.float32)
    scores[::3] = scores[::3].round()  # ties, some of them between the two zeros
    indices = torch.arange(problem.top_k, dtype=torch.int32, device=scores.device)
    counts = rng.integers(0, problem.top_k + 1, tokens, 1)
    counts[0] = problem.top_k
    counts[2::9] = 0
    local_topk = 2 * indices + rng.integers(0, 2, tokens, problem.top_k)
    return scores, local_topk.masked_fill(indices >= counts, -1)


def _global_topk_example(problem: DistributedTopKProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    per_rank = [replace(problem, rank=rank) for rank in range(problem.world_size)]
    candidates = torch.stack(
        [reference.pack_candidates(each, *_pack_example(each, tokens, rng)) for each in per_rank]
    )
    num_blocks = ceil_div(2 * problem.top_k, problem.page_size)
    return rng.integers(0, 3, tokens), candidates, rng.permutation(3 * num_blocks).view(3, num_blocks)


def _places_example(problem: PlacesProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    slots = rng.integers(0, 9999, tokens)
    slots[2::5] = -1
    return rng.integers(0, 9999, tokens), slots


def _pages_example(problem: PagesProblem, num_blocks: int, rng: RandomInputs) -> tuple[Any, ...]:
    """One rank picks its pages, and several lie rank after rank. More blocks would show nothing more."""
    num_blocks = min(num_blocks, 9)
    page_bytes = problem.page_size * sum(problem.plane_words) * problem.word.itemsize
    pages = rng.bytes(0, 256, problem.world_size, num_blocks, page_bytes).view(problem.word).transpose(0, 1)
    return (
        pages.new_zeros(pages.shape),
        pages,
        rng.permutation(num_blocks) if problem.world_size == 1 else None,
    )


def _partials_example(problem: MergeProblem, tokens: int, rng: RandomInputs) -> tuple[Tensor, Tensor]:
    lse = rng.normal(tokens, problem.world_size * problem.heads, scale=3, dtype=torch.float32)
    lse[::3, : problem.heads] = EMPTY_LSE
    lse[2::9] = EMPTY_LSE
    return rng.normal(*lse.shape, problem.head_dim), lse


def _merge_example(problem: MergeProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    messages = reference.pack_partials(problem, *_partials_example(problem, tokens, rng))
    return reference.unpack_partials(problem, messages)


def _load_pages() -> Implementation:
    from hostler_kernels.ops.attention.dcp.pages import order_pages

    return order_pages


def _load_places() -> Implementation:
    from hostler_kernels.ops.attention.dcp.places import local_places

    return local_places


def _load_pack_partials() -> Implementation:
    from hostler_kernels.ops.attention.dcp.merge import pack_partials

    return pack_partials


def _load_pack_candidates() -> Implementation:
    from hostler_kernels.ops.attention.dcp.topk import pack_candidates

    return pack_candidates


def _load_global_topk() -> Implementation:
    from hostler_kernels.ops.attention.dcp.topk import global_topk

    return global_topk


def _load_merge() -> Implementation:
    from hostler_kernels.ops.attention.dcp.merge import merge_ranks

    return merge_ranks


LOCAL_PLACES = Operator(
    "local_places",
    reference.local_places,
    routes=(Route[PlacesProblem]("interleaved.places", _load_places, needs_gpu, batch_invariant=True),),
    example=_places_example,
)
ORDER_PAGES = Operator(
    "order_pages",
    reference.order_pages,
    routes=(Route[PagesProblem]("interleaved.pages", _load_pages, needs_gpu, batch_invariant=True),),
    example=_pages_example,
    writes=(0,),
)
PACK_CANDIDATES = Operator(
    "index_offer",
    reference.pack_candidates,
    routes=(
        Route[DistributedTopKProblem](
            "interleaved.offer", _load_pack_candidates, needs_gpu, batch_invariant=True
        ),
    ),
    example=_pack_example,
)
GLOBAL_TOPK = Operator(
    "index_winners",
    reference.global_topk,
    routes=(
        Route[DistributedTopKProblem](
            "interleaved.winners", _load_global_topk, _global_topk_contract, batch_invariant=True
        ),
    ),
    example=_global_topk_example,
)
PACK_PARTIALS = Operator(
    "pack_partials",
    reference.pack_partials,
    routes=(Route[MergeProblem]("interleaved.pack", _load_pack_partials, needs_gpu, batch_invariant=True),),
    example=_partials_example,
)
DCP_MERGE = Operator(
    "merge_ranks",
    reference.merge_ranks,
    routes=(Route[MergeProblem]("interleaved.merge", _load_merge, needs_gpu, batch_invariant=True),),
    example=_merge_example,
)
