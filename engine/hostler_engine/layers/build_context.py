# SPDX-License-Identifier: Apache-2.0
"""What every layer is built from: the device, the weights, the operators and the bounds on a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hostler_api.cache_gather import CacheGather
from hostler_api.kv_cache_settings import KVDType
from hostler_api.models.region import Region
from hostler_api.models.rope import RopeSpec
from hostler_engine.distributed.collectives import ProcessGroup
from hostler_engine.layers.fp8_readers import FP8Reader
from hostler_engine.weights.parameters import Parameters
from hostler_kernels.library import Library
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.device import Device


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    device: Device
    dtype: torch.dtype
    library: Library
    parameters: Parameters

    tp_group: ProcessGroup
    dcp_group: ProcessGroup = field(default_factory=ProcessGroup)  # The TP ranks that divide the cache.
    cache_gather: CacheGather | None = None  # Set if some prefills gather that cache.
    exchanges_candidates: bool = True  # TP ranks may send only their best logits.
    stages: int = 1

    block_size: int  # The tokens in this rank's page of a block.
    max_length: int  # The tokens of one sequence.
    max_tokens: int  # The tokens of one step.
    max_chunks: int  # With those that pad a graph.
    spare_chunks: int = 0  # Of `max_chunks`, these are only ever padding.
    decode_window: int
    arena_rows: int
    expanded_bytes: int = 0  # For the blocks of a quantized cache that a prefill sees, in 16 bits.
    draft_depth: int = 0  # The most drafts in one chunk.
    max_drafts: int = 0  # The rows that drafts add to those of `max_sequences` decodes, at most.
    kv_dtype: KVDType = "auto"
    state_regions: Mapping[str, Region] = field(default_factory=dict)

    # Layers share these.
    arena: Arena = field(default_factory=Arena)
    expansion_arena: Arena = field(default_factory=Arena)  # It takes up to `expanded_bytes`.
    fp8_readers: list[FP8Reader] = field(default_factory=list)  # Of the sublayer that is being built.
    cos_sin_caches: dict[RopeSpec, Tensor] = field(default_factory=dict)

    @property
    def max_sequences(self) -> int:
        """The most sequences in one step."""
        return self.max_chunks - self.spare_chunks

    @property
    def max_logit_rows(self) -> int:
        """A bound on the positions that a step samples."""
        return self.max_sequences + self.max_drafts + self.spare_chunks * (1 + self.draft_depth)

    @property
    def max_decoding(self) -> int:
        """The most tokens of a step that are a sequence's last, or its drafts."""
        return min(self.max_tokens, self.max_sequences + self.max_drafts)
