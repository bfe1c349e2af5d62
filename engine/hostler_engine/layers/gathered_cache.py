# SPDX-License-Identifier: Apache-2.0
"""A prefill under decode context parallelism (DCP) that gathers the cache, in place of the queries.

Each layer all-gathers the pages of the step's prefills, still in the cache's format, and puts their entries
in the order of their positions. The result is an ordinary paged cache with a block table of its own, over
which a rank attends with only its own heads. `hostler_api/cache_gather.py` says which steps do this.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch
from hostler_kernels.runtime.batch import REQUEST
from hostler_kernels.runtime.rounding import ceil_div

_WORD_OF_SIZE = {4: torch.int32, 8: torch.int64}


class GatheredPrefills:
    """The prefills of a step that gathers. Their tokens come after the decodes', from `first_token` on."""

    def __init__(self, ctx: BuildContext, batch: ForwardBatch) -> None:
        assert ctx.cache_gather is not None
        inputs = batch.inputs
        counts = inputs.gathered_blocks
        self._group = ctx.dcp_group
        self._page_size = ctx.block_size
        self._max_blocks = ctx.cache_gather.max_blocks
        world_size = self._group.world_size

        tables = inputs.block_table.index_select(0, inputs.plan[inputs.num_decodes :, REQUEST])
        self._blocks = torch.cat([table[:count] for table, count in zip(tables, counts, strict=True)])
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

    def start_gather(self, cache: Tensor, planes: Sequence[int] = ()) -> Callable[[], Tensor]:
        """Starts the all-gather of one region. The result waits for it, and returns the gathered cache.

        `planes` are the bytes that an entry has in each plane of a page, if the format has several.
        """
        world_size = self._group.world_size
        num_blocks = len(self._blocks)
        page_bytes = math.prod(cache.shape[1:]) * cache.itemsize
        widths = planes or [page_bytes // self._page_size]
        word = _WORD_OF_SIZE.get(math.gcd(8, *widths), torch.uint8)  # a copy's time goes by its elements

        def allocate(num_ranks: int) -> Tensor:
            """It takes the most that any step does, so that the warm-up measures that."""
            memory = cache.new_empty(num_ranks * self._max_blocks, page_bytes // word.itemsize, dtype=word)
            return memory[: num_ranks * num_blocks]

        own = torch.index_select(cache.flatten(1).view(word), 0, self._blocks, out=allocate(1))
        by_rank = allocate(world_size).view(world_size, num_blocks, -1)
        wait = self._group.start_all_gather(own, by_rank)

        def in_order() -> Tensor:
            wait()
            pages = allocate(world_size)
            sizes = [self._page_size * width // word.itemsize for width in widths]
            for source, target in zip(by_rank.split(sizes, -1), pages.split(sizes, -1), strict=True):
                _interleave(source, target, self._page_size)
            return pages.view(cache.dtype).view(-1, *cache.shape[1:])

        return in_order

    def own_tokens(self) -> Tensor:
        """Deals the prefills' tokens out, and returns this rank's. The last is repeated to even them."""
        world_size = self._group.world_size
        rounds = torch.arange(ceil_div(len(self.lengths), world_size), device=self.lengths.device)
        return (rounds * world_size + self._group.rank).clamp_(max=len(self.lengths) - 1)

    def join(self, own: Tensor) -> Tensor:
        """Takes a row for each of `own_tokens`, and returns one for each of the prefills' tokens."""
        return self._group.all_gather_columns(own).view(-1, own.shape[1])[: len(self.lengths)]

    def to_local_slots(self, slots: Tensor) -> Tensor:
        """[tokens, topk] of the gathered cache -> those that this rank holds, in its own, and then -1."""
        world_size = self._group.world_size
        is_dropped = (slots < 0) | (slots % world_size != self._group.rank)
        entries = slots.clamp(min=0) // world_size
        local = self._blocks[entries // self._page_size] * self._page_size + entries % self._page_size
        return local.masked_fill_(is_dropped, -1).gather(1, is_dropped.byte().argsort(dim=1, stable=True))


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


def _interleave(by_rank: Tensor, pages: Tensor, page_size: int) -> None:
    """Copies one plane from [ranks, blocks, page] to [blocks x ranks, page], in the order of positions."""
    world_size = len(by_rank)
    by_position = by_rank.unflatten(2, (page_size, -1)).permute(1, 2, 0, 3)
    if pages.is_contiguous():  # it is the only plane
        pages.view(by_position.shape).copy_(by_position)
    elif page_size % world_size == 0:
        by_page = by_position.unflatten(1, (world_size, -1))
        pages.view(by_page.shape).copy_(by_page)
    else:  # a page ends among one entry's ranks, which no view expresses
        pages.copy_(by_position.reshape(pages.shape))
