# SPDX-License-Identifier: Apache-2.0
"""Decode context parallelism (DCP): ranks divide the MLA cache by token.

Of W ranks, position p lies on rank p mod W, as its entry p div W. A block has a page on each rank, so a slot
divides as a position does. This module leaves the cache where it lies, and exchanges queries and results.
Most prefills gather the cache instead (`gathered_cache.py`).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_kernels.ops.attention.dcp.op import DCP_MERGE, GLOBAL_TOPK, PACK_CANDIDATES
from hostler_kernels.ops.attention.dcp.reference import DistributedTopKProblem, MergeProblem
from hostler_kernels.ops.attention.indexer.op import INDEX_TOPK
from hostler_kernels.ops.attention.indexer.reference import TopKProblem
from hostler_kernels.ops.attention.mla.reference import MLAOutput
from hostler_kernels.ops.collectives.op import MERGE
from hostler_kernels.runtime.rounding import ceil_div


def local_slots(batch: ForwardBatch, group: ProcessGroup) -> Tensor:
    """Returns [tokens]: each token's slot on this rank, or -1 if another rank keeps it."""
    size = group.world_size
    if size == 1:
        return batch.slots
    return batch.memoized(
        "local slots", lambda: (batch.slots // size).where(batch.slots % size == group.rank, -1)
    )


def local_context_lengths(batch: ForwardBatch, group: ProcessGroup) -> Tensor:
    """Returns [tokens]: how much of each token's context lies on this rank."""
    size = group.world_size
    if size == 1:
        return batch.context_lengths
    return batch.memoized("local lengths", lambda: (batch.context_lengths + (size - 1 - group.rank)) // size)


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

    def __call__(self, scores: Tensor, block_table: Tensor, requests: Tensor, num_visible: Tensor) -> Tensor:
        """[tokens, max_entries] -> [tokens, topk]: this rank's slots among the global top-k, and then -1."""
        best = self._local_topk(scores, self._identity_table, self._zeros[: len(scores)], num_visible)
        candidates = self._group.all_gather(self._pack_candidates(scores, best))
        return self._global_topk(requests, candidates, block_table)


class DistributedAttention:
    """Every rank's heads attend to this rank's tokens. Each result goes back to its head's rank, which merges
    the parts by their log-sum-exp (LSE). With one rank there is nothing to send or merge.

    A copy's time goes by its number of elements, so the packing views pairs of 16-bit values as 32 bits.
    """

    def __init__(self, ctx: BuildContext, *, num_heads: int, head_dim: int) -> None:
        self._group = ctx.dcp_group
        problem = MergeProblem(
            ctx.device, ctx.dtype, world_size=self._group.world_size, heads=num_heads, head_dim=head_dim
        )
        self._merge = ctx.library.bind(DCP_MERGE, problem, ctx.max_tokens) if problem.world_size > 1 else None

    def __call__(self, q: Tensor, attend_locally: Callable[[Tensor], MLAOutput]) -> Tensor:
        """[tokens, num_heads, query size] -> [tokens, num_heads, head_dim]"""
        if self._merge is None:
            return attend_locally(q).out
        out, lse = attend_locally(self._group.all_gather_columns(q.flatten(1)).view(len(q), -1, q.shape[2]))
        assert lse is not None
        if push := self._group.push_for(MERGE, out):
            return push.merge(out, lse)
        received = self._group.all_to_all(self._pack(out, lse)).transpose(0, 1)
        head_dim = out.shape[-1]
        return self._merge(received[..., :head_dim], received[..., head_dim:].view(torch.float32)[..., 0])

    def _pack(self, out: Tensor, lse: Tensor) -> Tensor:
        """Returns [ranks, tokens, num_heads, ...] in `out`'s dtype: each output, then its float32 LSE."""
        ranks = self._group.world_size
        num_tokens, all_heads, head_dim = out.shape
        packed = lse.new_empty(ranks, num_tokens, all_heads // ranks, head_dim * out.itemsize // 4 + 1)
        by_token = packed.transpose(0, 1)
        by_token[..., :-1] = out.view(torch.float32).unflatten(1, (ranks, -1))
        by_token[..., -1] = lse.unflatten(1, (ranks, -1))
        return packed.view(out.dtype)
