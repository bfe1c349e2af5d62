# SPDX-License-Identifier: Apache-2.0
"""Decode context parallelism (DCP): ranks divide the MLA cache by token.

Of W ranks, position p lies on rank p mod W, as its entry p div W. A block has a page on each rank, so a slot
divides as a position does. This module leaves the cache where it lies, and exchanges queries and results.
Most prefills gather the cache instead (`gathered_cache.py`).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_kernels.ops.attention.dcp.op import (
    DCP_MERGE,
    GLOBAL_TOPK,
    LOCAL_PLACES,
    PACK_CANDIDATES,
    PACK_PARTIALS,
)
from hostler_kernels.ops.attention.dcp.reference import (
    DistributedTopKProblem,
    MergeProblem,
    PlacesProblem,
    unpack_partials,
)
from hostler_kernels.ops.attention.indexer.op import INDEX_TOPK
from hostler_kernels.ops.attention.indexer.reference import TopKProblem
from hostler_kernels.ops.attention.mla.reference import MLAOutput
from hostler_kernels.ops.collectives.op import MERGE
from hostler_kernels.runtime.rounding import ceil_div


class LocalPlaces:
    """Where a step's tokens lie on this rank, whose entries have `ratio` tokens each. All layers share it."""

    def __init__(self, ctx: BuildContext, *, ratio: int = 1) -> None:
        group = ctx.dcp_group
        self._problem = PlacesProblem(ctx.device, ctx.dtype, group.rank, group.world_size, ratio)
        self._is_divided = group.world_size * ratio > 1
        if self._is_divided:
            self._local_places = ctx.library.bind(LOCAL_PLACES, self._problem, ctx.max_tokens)

    def slots(self, batch: ForwardBatch) -> Tensor:
        """Returns [tokens]: each token's slot on this rank, or -1 if another rank keeps it."""
        return batch.slots if self._problem.world_size == 1 else self._places(batch)[0]

    def lengths(self, batch: ForwardBatch) -> Tensor:
        """Returns [tokens]: how many entries of each token's context lie on this rank, or 0 for padding."""
        return self._places(batch)[1] if self._is_divided else batch.context_lengths

    def _places(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        key = ("local places", self._problem.ratio)
        return batch.memoized(key, lambda: self._local_places(batch.positions, batch.slots))


class DistributedTopK:
    """The top-k over all ranks' entries. Each rank sends its own top-k, and keeps those of them that win."""

    def __init__(self, ctx: BuildContext, *, topk: int, max_entries: int, max_tokens: int) -> None:
        self._group = ctx.dcp_group
        local = TopKProblem(ctx.device, ctx.dtype, top_k=topk, page_size=ctx.block_size)
        distributed = DistributedTopKProblem(
            ctx.device,
            ctx.dtype,
            top_k=topk,
            page_size=ctx.block_size,
            rank=self._group.rank,
            world_size=self._group.world_size,
        )
        self._local_topk = ctx.library.bind(INDEX_TOPK, local, max_tokens)
        self._pack_candidates = ctx.library.bind(PACK_CANDIDATES, distributed, max_tokens)
        self._global_topk = ctx.library.bind(GLOBAL_TOPK, distributed, max_tokens)
        # Through this block table of one request, an entry's slot is its own index.
        num_blocks = ceil_div(max_entries, ctx.block_size)
        self._identity_table = torch.arange(num_blocks, dtype=torch.int32, device=ctx.device.torch_device)[
            None
        ]
        self._zeros = self._identity_table.new_zeros(max_tokens)

    def __call__(
        self, scores: Tensor, block_table: Tensor, requests: Tensor, num_visible: Tensor, out: Tensor
    ) -> Tensor:
        """[tokens, max_entries] -> [tokens, topk]: this rank's slots among the global top-k, and then -1."""
        best = self._local_topk(scores, self._identity_table, self._zeros[: len(scores)], num_visible)
        candidates = self._group.all_gather(self._pack_candidates(scores, best))
        return self._global_topk(requests, candidates, block_table, out)


class DistributedAttention:
    """Every rank's heads attend to this rank's tokens. Each result goes back to its head's rank, which merges
    the parts by their log-sum-exp (LSE). With one rank there is nothing to send or merge.

    With `by_head`, the queries lie as [heads, tokens, size], so an all-gather leaves all heads in order.
    """

    def __init__(self, ctx: BuildContext, *, num_heads: int, head_dim: int, by_head: bool) -> None:
        self._group = ctx.dcp_group
        self._by_head = by_head
        self._problem = MergeProblem(
            ctx.device, ctx.dtype, world_size=self._group.world_size, heads=num_heads, head_dim=head_dim
        )
        if self._group.world_size > 1:
            self._pack = ctx.library.bind(PACK_PARTIALS, self._problem, ctx.max_tokens)
            self._merge = ctx.library.bind(DCP_MERGE, self._problem, ctx.max_tokens)

    def __call__(self, q: Tensor, attend_locally: Callable[[Tensor], MLAOutput]) -> Tensor:
        """[tokens, num_heads, query size] -> [tokens, num_heads, head_dim]"""
        if self._group.world_size == 1:
            return attend_locally(q).out
        out, lse = attend_locally(self._all_heads(q))
        assert lse is not None
        if push := self._group.push_for(MERGE, out):
            return push.merge(out, lse)
        return self._merge(*unpack_partials(self._problem, self._group.all_to_all(self._pack(out, lse))))

    def _all_heads(self, q: Tensor) -> Tensor:
        if self._by_head:
            return self._group.all_gather(q.transpose(0, 1)).flatten(0, 1).transpose(0, 1)
        return self._group.all_gather_columns(q.flatten(1)).view(len(q), -1, q.shape[2])
