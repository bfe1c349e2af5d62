# SPDX-License-Identifier: Apache-2.0
"""What the layers know of the step that they run."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hostler_api.models.region import Region
from hostler_kernels.ops.drafts.reference import as_decodes
from hostler_kernels.ops.token_places.reference import ChunkPlaces, chunk_places
from hostler_kernels.runtime.batch import Batch, TokenMetadata

T = TypeVar("T")
SAVE_ENDS = "save_ends"  # Its name among the caches of a model with recurrent state.
_DTYPE_OF_ITEMSIZE = {1: torch.uint8, 4: torch.float32}


class GroupInputs(NamedTuple):
    """The inputs that differ between cache groups."""

    block_table: Tensor  # [requests, max blocks]
    slots: Tensor  # [tokens]


@dataclass(frozen=True)
class ForwardBatch:
    """One step's inputs. What is derived from them is computed at its first use, and once for all layers."""

    inputs: Batch
    caches: Mapping[str, Tensor]  # The views of the KV cache and of the requests' state, by region name.
    all_token_ids: Tensor  # [requests, max_length + 1]: the tokens of every running request.
    num_drafts: int = 0  # The drafts in all chunks.
    logits_indices: Tensor | None = None  # If set, a model may return the features of these tokens alone.
    # By region name, for the regions outside the first cache group, which `inputs` describes.
    group_inputs: Mapping[str, GroupInputs] = field(default_factory=dict)
    place_in_chunks: Callable[[Tensor, Tensor], ChunkPlaces] = chunk_places
    split_drafts: Callable[[Tensor, Tensor, int, int], tuple[Tensor, Tensor]] = as_decodes
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def memoized(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns a value that several layers would each derive alike from the inputs."""
        if key not in self._memo:
            self._memo[key] = compute()
        value: T = self._memo[key]
        return value

    def attention_inputs(self, region: str) -> Batch:
        """Returns `drafts_as_decodes`, with the block table and the slots of that region's cache group."""
        if (group := self.group_inputs.get(region)) is None:
            return self.drafts_as_decodes
        return self.drafts_as_decodes._replace(block_table=group.block_table, slots=group.slots)

    @property
    def positions(self) -> Tensor:
        """[tokens]: each token's position in its sequence."""
        return self.inputs.positions

    @property
    def slots(self) -> Tensor:
        """[tokens]: each token's slot in the KV cache, or -1 for padding."""
        return self.inputs.slots

    @property
    def has_prefills(self) -> bool:
        return self.inputs.num_decodes < len(self.inputs.plan)

    @property
    def save_ends(self) -> Tensor:
        """[saves + 1]: the tokens before which the step saves a recurrent state. See `NO_SAVE`."""
        return self.caches[SAVE_ENDS]

    @cached_property
    def token_indices(self) -> Tensor:
        """[tokens]: 0, 1, 2 and so on."""
        return torch.arange(len(self.inputs.tokens), dtype=torch.int32, device=self.inputs.plan.device)

    @cached_property
    def _places(self) -> ChunkPlaces:
        return self.place_in_chunks(self.positions, self.inputs.plan)

    @property
    def chunk_ids(self) -> Tensor:
        """[tokens]: the index of the chunk that each token belongs to."""
        return self._places.chunk_ids

    @property
    def token_metadata(self) -> TokenMetadata:
        return self._places.metadata

    @property
    def request_indices(self) -> Tensor:
        """[tokens]: the index of each token's request, or -1 for padding."""
        return self.token_metadata.requests

    @property
    def context_lengths(self) -> Tensor:
        """[tokens]: the length of each token's sequence up to and including itself, or 0 for padding."""
        return self._places.context_lengths

    @cached_property
    def drafts_as_decodes(self) -> Batch:
        """The inputs with a chunk of its own for each draft, so that the decode kernels serve the drafts."""
        inputs = self.inputs
        if not self.num_drafts:
            return inputs
        plan, lengths = self.split_drafts(inputs.plan, inputs.lengths, inputs.num_decodes, self.num_drafts)
        return inputs._replace(plan=plan, num_decodes=inputs.num_decodes + self.num_drafts, lengths=lengths)


def region_views(blocks: Tensor, regions: Iterable[Region], dtype: torch.dtype) -> dict[str, Tensor]:
    """Divides [blocks, bytes] into a view of each region, [blocks, *region.shape], by its name."""
    views = {}
    start = 0
    for region in regions:
        region_bytes = blocks[:, start : start + region.bytes(dtype.itemsize)]
        region_dtype = _DTYPE_OF_ITEMSIZE[region.itemsize] if region.itemsize else dtype
        views[region.name] = region_bytes.view(region_dtype).unflatten(1, region.shape)
        start += region.aligned_bytes(dtype.itemsize)
    return views
