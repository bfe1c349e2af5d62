# SPDX-License-Identifier: Apache-2.0
"""What the layers know of the step that they run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hostler_api.models.region import Region
from hostler_kernels.rows import FIRST, ROW, Batch

_TYPES = {1: torch.uint8, 4: torch.float32}


@dataclass
class Context:
    batch: Batch
    caches: Mapping[str, Tensor]  # by their regions' names
    chosen: Tensor | None = None  # the slots that the last indexer chose for each token
    keeps_choice: bool = False  # indexers leave `chosen` as it is

    @cached_property
    def chunks(self) -> Tensor:
        """Of each token."""
        plan, places = self.batch.plan, torch.arange(len(self.batch.tokens), device=self.batch.plan.device)
        return torch.bucketize(places, plan[:, FIRST].long(), right=True) - 1

    @cached_property
    def rows(self) -> Tensor:
        """Of each token; -1 for padding."""
        return self.batch.plan[:, ROW].index_select(0, self.chunks)

    @cached_property
    def lengths(self) -> Tensor:
        """Of each token's sequence, up to itself; 0 for padding."""
        return (self.batch.positions + 1) * (self.batch.slots >= 0)


def carve(blocks: Tensor, regions: Iterable[Region], dtype: torch.dtype) -> dict[str, Tensor]:
    """From [blocks, bytes] to a view of each region, with the blocks as its first axis."""
    views, start = {}, 0
    for region in regions:
        own = blocks[:, start : start + region.bytes(dtype.itemsize)]
        views[region.name] = own.view(_TYPES[region.itemsize] if region.itemsize else dtype).unflatten(
            1, region.shape
        )
        start += region.room(dtype.itemsize)
    return views
