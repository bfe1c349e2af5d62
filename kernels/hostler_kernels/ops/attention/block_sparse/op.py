# SPDX-License-Identifier: Apache-2.0
"""The routes of block-sparse GQA."""

import itertools
from typing import Any

import torch

from hostler_kernels.ops.attention.block_sparse import reference
from hostler_kernels.ops.attention.block_sparse.reference import MIN_SHARING_TOKENS, BlockSparseProblem
from hostler_kernels.ops.attention.quadpair.plan import Line, quadpair_contract
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import (
    Implementation,
    Operator,
    Route,
    needs_mma,
    needs_tensor_cores,
    needs_wgmma,
)

_MAX_CHOICES = 12_000  # of a tile's tokens; their hash table then takes 128 KiB, or half that with mma


def _contract(problem: BlockSparseProblem) -> str | None:
    max_group = 64 if problem.head_dim <= 256 else 32
    if not 16 <= problem.head_dim <= 512 or problem.heads > max_group * problem.kv_heads:
        return f"needs a head size from 16 to 512, and at most {max_group} heads for each KV head"
    return needs_tensor_cores(problem)


def _pipeline_contract(problem: BlockSparseProblem) -> str | None:
    if problem.head_dim != 256 or not 4 <= problem.group <= 64:
        return "needs a head size of 256, and 4 to 64 heads for each KV head"
    if problem.ratio not in (4, 8) or problem.block_size % problem.ratio:
        return "needs groups of 4 or 8 tokens, which fill a block"
    if 128 // problem.group * (1 + problem.top_k) > _MAX_CHOICES:
        return "needs room in shared memory for the groups of a tile's tokens"
    return None


def _warpgroup_contract(problem: BlockSparseProblem) -> str | None:
    return _pipeline_contract(problem) or needs_wgmma(problem)


def _mma_contract(problem: BlockSparseProblem) -> str | None:
    return _pipeline_contract(problem) or needs_mma(problem)


def _quadpair_contract(problem: BlockSparseProblem) -> str | None:
    return quadpair_contract(problem, Line.of_gqa(problem.head_dim))


def _example(problem: BlockSparseProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    """Block 0 holds NaN and is never chosen. Every ninth token is padding, and so is the second prompt."""
    block_size = problem.block_size
    ratio = problem.ratio
    num_blocks = 2 * problem.top_k * ratio // block_size + 2
    cache = rng.normal(num_blocks, 2, problem.kv_heads, block_size, problem.head_dim)
    cache[0] = torch.nan
    ranks = rng.integers(0, 2**30, tokens, (num_blocks - 1) * block_size // ratio)
    groups = ranks.topk(problem.top_k).indices.int() + block_size // ratio
    slots = rng.integers(block_size, num_blocks * block_size, tokens)
    counts = rng.integers(1, problem.top_k + 1, tokens, 1)
    counts[0] = problem.top_k
    for padding in (slice(2, None, 9), 1 + tokens // 3 if tokens >= 6 else slice(0)):
        counts[padding] = 0
        slots[padding] = -1
    groups.masked_fill_(torch.arange(problem.top_k, device=groups.device) >= counts, -1)
    queries = rng.normal(tokens, problem.heads, problem.head_dim, scale=2)
    lengths = counts[:, 0] * ratio + (slots + 1) % ratio
    cache = problem.format.paged(cache) if problem.format else cache
    chunks = [tokens // 3, 1, tokens - tokens // 3 - 2] if tokens >= 6 else [tokens]
    firsts = itertools.accumulate(chunks, initial=tokens - sum(chunks))
    prompts = slots.new_tensor(
        [[0, first, count, 1, 0] for first, count in zip(firsts, chunks, strict=False)]
    )
    return queries, cache, groups, slots, lengths, prompts, tokens - sum(chunks)


def _load_warpgroup() -> Implementation:
    from hostler_kernels.ops.attention.block_sparse.warpgroup import block_sparse_attention

    return block_sparse_attention


def _load_mma() -> Implementation:
    from hostler_kernels.ops.attention.block_sparse.warpgroup import block_sparse_attention_by_warp

    return block_sparse_attention_by_warp


def _load_split_kv() -> Implementation:
    from hostler_kernels.ops.attention.block_sparse.split_kv import block_sparse_attention

    return block_sparse_attention


def _load_quadpair() -> Implementation:
    from hostler_kernels.ops.attention.block_sparse.quadpair import block_sparse_attention

    return block_sparse_attention


BLOCK_SPARSE_ATTENTION = Operator(
    "chosen_groups_attention",
    reference.block_sparse_attention,
    routes=(
        Route[BlockSparseProblem](
            "attention.chosen-warpgroup",
            _load_warpgroup,
            _warpgroup_contract,
            min_rows=MIN_SHARING_TOKENS + 1,
            builds_on=("attention.chosen-groups",),
        ),
        Route(
            "attention.chosen-mma",
            _load_mma,
            _mma_contract,
            min_rows=MIN_SHARING_TOKENS + 1,
            builds_on=("attention.chosen-groups",),
        ),
        Route("attention.chosen-groups", _load_split_kv, _contract),
        Route("attention.qpn-chosen-groups", _load_quadpair, _quadpair_contract),
    ),
    example=_example,
    reference_captures=False,
)
