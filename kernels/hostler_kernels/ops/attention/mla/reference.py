# SPDX-License-Identifier: Apache-2.0
"""Multi-head latent attention (MLA), in its absorbed form. Prefill and decode are the same operator.

A token has one cache entry that all heads share: a latent, and a part that RoPE has rotated. The whole entry
is the key, and the latent is the value. In dense MLA a token attends to its whole sequence so far, and in
sparse MLA only to the entries that an indexer chose for it.

A layer's cache is [blocks, page_size, entry width]. A slot is block x page_size + offset, and -1 is none.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_kernels.formats.mla import MLAEntry
from hostler_kernels.ops.state_ring.reference import gather_history
from hostler_kernels.runtime.batch import TokenMetadata
from hostler_kernels.runtime.rounding import ceil_div
from hostler_kernels.runtime.routes import Problem

WGMMA_HEADS = 64  # in one tile of the warpgroup kernel
MMA_HEADS = 16  # of a warp in the same kernel on mma
EMPTY_LSE = -1e30  # the LSE of no keys; it is finite, so that merging empty results gives no NaN
_SCORES_AT_ONCE = 2**24  # bounds the reference's memory


@dataclass(frozen=True)
class MLAWriteProblem(Problem):
    entry: MLAEntry
    page_size: int  # entries in a cache block


@dataclass(frozen=True)
class MLAProblem(MLAWriteProblem):
    """The sizes of sparse MLA."""

    heads: int
    top_k: int  # the most entries that are chosen for a token
    scale: float  # of the scores
    window: int = 0  # the recent tokens that it also attends to, itself included
    ring_length: int = 0  # of the ring that holds those
    returns_lse: bool = False  # for a merge with other ranks' results

    @property
    def value_size(self) -> int:
        """With a window, as in DeepSeek V4, the RoPE part belongs to the value too."""
        return self.entry.size if self.window else self.entry.latent_dim


@dataclass(frozen=True)
class DenseMLAProblem(MLAWriteProblem):
    heads: int
    scale: float  # of the scores
    decodes: bool  # each chunk is a sequence's last token, with its drafts
    returns_lse: bool = False  # for a merge with other ranks' results

    @property
    def value_size(self) -> int:
        return self.entry.latent_dim


class PagedContext(NamedTuple):
    """The entries that each token of some whole chunks attends to. All but the table are [tokens]."""

    block_table: Tensor  # [requests, max blocks]
    requests: Tensor
    lengths: Tensor  # it sees this many of its request's first entries; 0 for padding
    before: Tensor  # the number of earlier tokens in its chunk
    after: Tensor  # the number of later ones; negative for padding past the chunk's end


class SlidingWindow(NamedTuple):
    """The entries of each token's last few, which lie in the step itself or in its request's state ring."""

    new_entries: Tensor  # [tokens, entry width]
    ring: Tensor  # [requests, ring length, entry width]
    metadata: TokenMetadata
    sinks: Tensor  # [heads]: the score of attending to nothing


class MLAOutput(NamedTuple):
    out: Tensor  # [tokens, heads, value size]
    lse: Tensor | None  # [tokens, heads]: the base-2 log-sum-exp, if the problem asks for it


def mla_cache_write(problem: MLAWriteProblem, values: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Encodes `values`, [tokens, latent_dim + rope_dim], into their slots."""
    has_slot = slots >= 0
    if not has_slot.any():
        return
    slots = slots[has_slot]
    cache[slots // problem.page_size, slots % problem.page_size] = problem.entry.encode(values[has_slot])


def dense_mla(problem: DenseMLAProblem, queries: Tensor, cache: Tensor, context: PagedContext) -> MLAOutput:
    """`queries` is [tokens, heads, latent_dim + rope_dim]. A token that sees no entry gets zeros."""
    out = queries.new_zeros(len(queries), problem.heads, problem.entry.latent_dim)
    lse = queries.new_full(queries.shape[:2], EMPTY_LSE, dtype=torch.float32)
    sees_any = context.lengths > 0
    for request in context.requests[sees_any].unique().tolist():
        own = (sees_any & (context.requests == request)).nonzero()[:, 0]
        longest = int(context.lengths[own].max())
        entries = cache[context.block_table[request, : ceil_div(longest, problem.page_size)]]
        keys = problem.entry.decode(entries.flatten(0, 1)[:longest]).to(problem.dtype).float()
        for tokens in own.split(max(1, _SCORES_AT_ONCE // (problem.heads * max(keys.shape)))):
            is_later = torch.arange(longest, device=keys.device) >= context.lengths[tokens, None, None]
            scores = (queries[tokens].float() @ keys.T * problem.scale).masked_fill(is_later, -torch.inf)
            out[tokens] = (scores.softmax(-1) @ keys[:, : problem.entry.latent_dim]).to(problem.dtype)
            if problem.returns_lse:
                lse[tokens] = scores.logsumexp(-1) / math.log(2)
    return MLAOutput(out, lse if problem.returns_lse else None)


def sparse_mla(
    problem: MLAProblem,
    queries: Tensor,
    cache: Tensor | None,
    slots: Tensor | None,
    window: SlidingWindow | None = None,
) -> MLAOutput:
    """Takes one softmax over each token's window, its chosen entries and the sink.

    `queries` is [tokens, heads, latent_dim + rope_dim]. `slots` is [tokens, top_k], with any -1 last. A layer
    that has only a window passes no cache and no slots.
    """
    longest = 0 if slots is None else int((slots >= 0).sum(1).max())
    at_once = max(1, _SCORES_AT_ONCE // ((longest + problem.window + 1) * problem.entry.size))
    results = []
    lse = []
    for tokens in torch.arange(len(queries), device=queries.device).split(at_once):
        sources = []
        if window:
            sources.append(
                gather_history(
                    window.new_entries, window.ring, window.metadata, range(problem.window), tokens
                )
            )
        if cache is not None and slots is not None:
            chosen = slots[tokens, : max(1, longest)]
            sources.append(
                (cache[chosen.clamp(min=0) // problem.page_size, chosen % problem.page_size], chosen >= 0)
            )
        entries, exists = (torch.cat(parts, 1) for parts in zip(*sources, strict=True))

        keys = problem.entry.decode(entries).to(problem.dtype).float().masked_fill(~exists[..., None], 0)
        scores = (queries[tokens].float() @ keys.mT * problem.scale).masked_fill(~exists[:, None], -torch.inf)
        if window:
            scores = torch.cat([scores, window.sinks[:, None].expand(len(tokens), -1, 1)], -1)
        probs = scores.softmax(-1)[..., : keys.shape[1]].masked_fill(~exists[:, None], 0)
        results.append(probs @ keys[..., : problem.value_size])
        if problem.returns_lse:
            lse.append((scores.logsumexp(-1) / math.log(2)).clamp(min=EMPTY_LSE))
    return MLAOutput(torch.cat(results).to(problem.dtype), torch.cat(lse) if problem.returns_lse else None)
