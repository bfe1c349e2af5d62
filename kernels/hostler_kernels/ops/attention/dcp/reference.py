# SPDX-License-Identifier: Apache-2.0
"""Decode context parallelism (DCP): the top-k and the attention of a cache that ranks divide by token.

Of W ranks, entry e of rank r is position e x W + r. Each rank packs its best entries as candidates, the ranks
all-gather those, and each keeps its own among the global top-k.

A candidate is an integer that sorts as its score does, and on a tie puts the earlier position first. So no
two are equal, and 0 stands for none.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hostler_kernels.runtime.routes import Problem

POSITION_BITS = 25
LAST_POSITION = (1 << POSITION_BITS) - 1


@dataclass(frozen=True)
class DistributedTopKProblem(Problem):
    top_k: int  # also the number of each rank's candidates
    page_size: int  # entries that this rank holds of a cache block
    rank: int
    world_size: int


@dataclass(frozen=True)
class MergeProblem(Problem):
    world_size: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class PlacesProblem(Problem):
    rank: int
    world_size: int
    ratio: int = 1  # the tokens of one entry


@dataclass(frozen=True)
class PagesProblem(Problem):
    """Pages are integer words, and hold each plane of all their entries in turn."""

    world_size: int
    page_size: int
    plane_words: tuple[int, ...]  # that an entry has in each plane
    word: torch.dtype


def order_pages(problem: PagesProblem, out: Tensor, pages: Tensor, blocks: Tensor | None) -> None:
    """Fills [blocks, ranks, page] with each block's entries from all ranks, in the order of their positions.

    `pages` has that shape too, and its pages may lie apart. With `blocks`, it takes only those of them.
    """
    chosen = pages if blocks is None else pages.index_select(0, blocks)
    sizes = [problem.page_size * words for words in problem.plane_words]
    for source, target in zip(chosen.split(sizes, -1), out.split(sizes, -1), strict=True):
        by_position = source.unflatten(2, (problem.page_size, -1)).transpose(1, 2)
        target.copy_(by_position.reshape(target.shape))


def local_places(problem: PlacesProblem, positions: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's slot on this rank or -1, and how many whole entries of its context lie there.

    All are [tokens]. A token of padding has a slot of -1, and no context.
    """
    size = problem.world_size
    own_slots = (slots // size).where(slots % size == problem.rank, -1)
    lengths = (positions + 1) * (slots >= 0)
    return own_slots, (lengths + (size - 1 - problem.rank)) // size // problem.ratio


def pack_candidates(problem: DistributedTopKProblem, scores: Tensor, local_topk: Tensor) -> Tensor:
    """Returns int64 [tokens, top_k]. `local_topk` lists this rank's best entries in order, and then -1."""
    values = scores.gather(1, local_topk.clamp(min=0).long())
    bits = values.view(torch.int32).masked_fill(values == 0, 0).long()
    sort_key = torch.where(bits < 0, ~bits, bits + 2**31)
    tie_break = (local_topk * problem.world_size + problem.rank) ^ LAST_POSITION
    return (sort_key << POSITION_BITS | tie_break).masked_fill(local_topk < 0, 0)


def global_topk(
    problem: DistributedTopKProblem,
    requests: Tensor,
    candidates: Tensor,
    block_table: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """Returns [tokens, top_k]: the cache slots of this rank's entries among the best of all, and then -1.

    `requests` has each token's request index, and `candidates` is [ranks, tokens, top_k]. The result goes
    into `out`, if there is one.
    """
    threshold = candidates.transpose(0, 1).flatten(1).topk(problem.top_k).values[:, -1:].clamp(min=1)
    local = candidates[problem.rank]
    local = local.gather(1, (local < threshold).byte().argsort(dim=1, stable=True))
    is_dropped = local < threshold
    entries = ((~local & LAST_POSITION) // problem.world_size).masked_fill(is_dropped, 0)
    blocks = block_table[requests[:, None], entries // problem.page_size]
    slots = blocks * problem.page_size + entries % problem.page_size
    slots.masked_fill_(is_dropped, -1)
    return slots.int() if out is None else out.copy_(slots)


def pack_partials(problem: MergeProblem, partials: Tensor, lse: Tensor) -> Tensor:
    """Takes [tokens, all ranks' heads, head_dim] and its LSE. Returns each rank's message, as int32."""
    by_rank = (len(partials), problem.world_size, -1)
    planes = (plane.reshape(by_rank).transpose(0, 1).flatten(1) for plane in (partials, lse))
    return torch.cat([plane.contiguous().view(torch.int32) for plane in planes], 1)


def unpack_partials(problem: MergeProblem, messages: Tensor) -> tuple[Tensor, Tensor]:
    """Views every rank's message as the two arguments of `merge_ranks`."""
    num_results = messages.shape[1] // (problem.head_dim * problem.dtype.itemsize // 4 + 1)
    partials = (
        messages[:, :-num_results].view(problem.dtype).unflatten(1, (-1, problem.heads, problem.head_dim))
    )
    lse = messages[:, -num_results:].view(torch.float32).unflatten(1, (-1, problem.heads))
    return partials.transpose(0, 1), lse.transpose(0, 1)


def merge_ranks(problem: MergeProblem, partials: Tensor, lse: Tensor) -> Tensor:
    """Merges [tokens, ranks, heads, head_dim] by its base-2 LSE, [tokens, ranks, heads], over the ranks."""
    weights = (lse - lse.amax(1, keepdim=True)).exp2()
    return (partials.float() * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1).to(problem.dtype)
