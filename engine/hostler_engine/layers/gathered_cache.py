# SPDX-License-Identifier: Apache-2.0
"""A prefill under decode context parallelism (DCP) that gathers the cache, in place of the queries.

Each layer all-gathers the pages of the step's prefills, still in the cache's format, and puts their entries
in the order of their positions. The result is an ordinary paged cache with a block table of its own, over
which a rank attends with only its own heads. `hostler_api/cache_gather.py` says which steps do this.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_kernels.ops.attention.dcp.op import ORDER_PAGES
from hostler_kernels.ops.attention.dcp.reference import PagesProblem
from hostler_kernels.runtime.batch import REQUEST
from hostler_kernels.runtime.rounding import ceil_div

_WORD_OF_SIZE = {4: torch.int32, 8: torch.int64}


class GatheredPrefills:
    """The prefills of a step that gathers. Their tokens come after the decodes', from `first_token` on."""

    def __init__(self, ctx: BuildContext, batch: ForwardBatch) -> None:
        inputs = batch.inputs
        counts = inputs.gathered_blocks
        self._group = ctx.dcp_group
        self._page_size = ctx.block_size
        world_size = self._group.world_size

        tables = inputs.block_table.index_select(0, inputs.plan[inputs.num_decodes :, REQUEST])
        self.blocks = torch.cat([table[:count] for table, count in zip(tables, counts, strict=True)])
        # A block's pages on all ranks become as many consecutive pages of the gathered cache.
        pages = torch.arange(max(counts) * world_size, dtype=torch.int32, device=tables.device)
        starts = itertools.accumulate(counts[:-1], initial=0)
        self.block_table = torch.stack([pages + start * world_size for start in starts])
        self.block_table.clamp_(max=sum(counts) * world_size - 1)
        self.max_length = len(pages) * ctx.block_size

        # These are copies, since a kernel is compiled for aligned tensors.
        self.first_token = inputs.num_decodes + batch.num_drafts
        self.requests = (batch.chunk_ids[self.first_token :] - inputs.num_decodes).int()
        self.lengths = batch.context_lengths[self.first_token :].clone()

    @cached_property
    def own_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        """Deals the prefills' tokens out, and returns this rank's, with their requests and lengths.

        The last token is repeated to even the ranks' shares.
        """
        world_size = self._group.world_size
        count = len(self.lengths)
        end = ceil_div(count, world_size) * world_size
        own = torch.arange(self._group.rank, end, world_size, dtype=torch.int32, device=self.lengths.device)
        own.clamp_(max=count - 1)
        return own + self.first_token, self.requests.index_select(0, own), self.lengths.index_select(0, own)

    def join(self, own: Tensor) -> Tensor:
        """Takes a row for each of `own_tokens`, and returns one for each of the prefills' tokens."""
        return self._group.all_gather_columns(own).view(-1, own.shape[1])[: len(self.lengths)]

    def to_local_slots(self, slots: Tensor) -> Tensor:
        """[tokens, topk] of the gathered cache -> those that this rank holds, in its own, and then -1."""
        world_size = self._group.world_size
        is_dropped = (slots < 0) | (slots % world_size != self._group.rank)
        entries = slots.clamp(min=0) // world_size
        local = self.blocks[entries // self._page_size] * self._page_size + entries % self._page_size
        return local.masked_fill_(is_dropped, -1).gather(1, is_dropped.byte().argsort(dim=1, stable=True))


class PageGather:
    """Gathers one region's pages. `planes` are the bytes that an entry has in each plane of a page."""

    def __init__(self, ctx: BuildContext, planes: Sequence[int]) -> None:
        assert ctx.cache_gather is not None
        self._group = ctx.dcp_group
        self._max_blocks = ctx.cache_gather.max_blocks
        self._word = _WORD_OF_SIZE.get(math.gcd(8, *planes), torch.uint8)
        words = tuple(size // self._word.itemsize for size in planes)
        order = PagesProblem(ctx.device, ctx.dtype, self._group.world_size, ctx.block_size, words, self._word)
        take = replace(order, world_size=1, plane_words=(sum(words),))
        self._take = ctx.library.bind(ORDER_PAGES, take, self._max_blocks)
        self._order = ctx.library.bind(ORDER_PAGES, order, self._max_blocks)

    def start(self, cache: Tensor, blocks: Tensor) -> Callable[[], Tensor]:
        """Starts the all-gather of those blocks. The result waits for it, and returns the gathered cache."""
        world_size = self._group.world_size
        own_pages = cache.flatten(1).view(self._word)

        def allocate(num_ranks: int) -> Tensor:
            """It takes the most that any step does, so that the warm-up measures that."""
            memory = own_pages.new_empty(num_ranks * self._max_blocks, own_pages.shape[1])
            return memory[: num_ranks * len(blocks)]

        own = allocate(1)
        self._take(own[:, None], own_pages[:, None], blocks)
        by_rank = allocate(world_size).view(world_size, len(blocks), -1)
        wait = self._group.start_all_gather(own, by_rank)

        def in_order() -> Tensor:
            wait()
            pages = allocate(world_size)
            self._order(pages.view(len(blocks), world_size, -1), by_rank.transpose(0, 1), None)
            return pages.view(cache.dtype).view(-1, *cache.shape[1:])

        return in_order


def gathered_prefills(ctx: BuildContext, batch: ForwardBatch) -> GatheredPrefills | None:
    """Returns None if the step exchanges its queries."""
    if not batch.inputs.gathered_blocks:
        return None
    return batch.memoized("gathered prefills", lambda: GatheredPrefills(ctx, batch))


def for_decodes(ctx: BuildContext, batch: ForwardBatch, topk_indices: Tensor) -> Tensor:
    """Returns the step's choice of slots as a later decode reads it, which gathers nothing."""
    if (prefills := gathered_prefills(ctx, batch)) is None:
        return topk_indices
    first = prefills.first_token
    return torch.cat([topk_indices[:first], prefills.to_local_slots(topk_indices[first:])])
