# SPDX-License-Identifier: Apache-2.0
"""A cache that ranks divide by token: of W ranks, position p lies on rank p mod W, as its entry p div W.

A block is a page on each rank, so a slot divides as a position does.
"""

import torch
from torch import Tensor

from hostler_engine.models.context import Context
from hostler_engine.models.workshop import Workshop
from hostler_engine.parallel import ParallelContext
from hostler_kernels.indexer import INDEX_CHOICE, ChoiceProblem
from hostler_kernels.interleaved import OFFER, WINNERS, ContestProblem


def own_slots(slots: Tensor, peers: ParallelContext, context: Context) -> Tensor:
    """Of the step's tokens: -1 for one that another rank keeps."""
    if peers.ranks == 1:
        return slots
    return context.once(
        "own slots", lambda: (slots // peers.ranks).where(slots % peers.ranks == peers.rank, -1)
    )


def own_lengths(lengths: Tensor, peers: ParallelContext, context: Context) -> Tensor:
    if peers.ranks == 1:
        return lengths
    return context.once("own lengths", lambda: (lengths + (peers.ranks - 1 - peers.rank)) // peers.ranks)


class GlobalChoice:
    """The best entries of all ranks. Each offers as many as may win, and keeps the slots of its winners."""

    def __init__(self, shop: Workshop, count: int, longest: int, max_rows: int) -> None:
        peers, entries = shop.cache_peers, shop.block_size
        problem = ContestProblem(shop.device, shop.dtype, count, entries, peers.rank, peers.ranks)
        self._gather = peers.gather
        self._choose = shop.library.bind(
            INDEX_CHOICE, ChoiceProblem(shop.device, shop.dtype, count, entries), max_rows
        )
        self._offer = shop.library.bind(OFFER, problem, max_rows)
        self._winners = shop.library.bind(WINNERS, problem, max_rows)
        # Through this table of one row, a slot is the entry's own number.
        self._in_order = torch.arange(-(-longest // entries), dtype=torch.int32, device=shop.device.place)[
            None
        ]
        self._first_row = self._in_order.new_zeros(max_rows)

    def __call__(self, scores: Tensor, page_table: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        best = self._choose(scores, self._in_order, self._first_row[: len(scores)], visible)
        slots: Tensor = self._winners(rows, self._gather(self._offer(scores, best)), page_table)
        return slots
