# SPDX-License-Identifier: Apache-2.0
"""`spec.kvCache`: the size and layout of the KV cache, and the tiers below it."""

from typing import Literal

from pydantic import Field

from hostler_api.quantity import Size, to_bytes
from hostler_api.schema import Schema

STAGING_BYTES = 256 * 2**20
KVDType = Literal["auto", "fp8", "nvfp4"]


class DRAMSettings(Schema):
    """A tier in host memory, which keeps blocks that the device has dropped."""

    size: Size
    """Most memory that the tier takes, per replica. It is taken at start."""


class NVMeSettings(Schema):
    """A tier on disk, which outlives the engine."""

    size: Size
    """Most bytes on disk, per replica, counting files that earlier runs left."""
    path: str | None = Field(default=None, pattern="^/", max_length=1024)
    """A folder on the node. Default: a claim on a cluster, and the cache folder for `hostler serve`."""


class KVCacheSettings(Schema):
    """The size and layout of the KV cache, and the tiers below it."""

    dtype: KVDType = "auto"
    """Type of keys and values. The default, auto, is engine.dtype; fp8 and nvfp4 are smaller, and lossy."""
    block_size: Literal[16, 32, 64, 128, 256] = 64
    """Tokens in one block. Default: 64, or what one entry of the model's cache stands for."""
    blocks: int | None = Field(default=None, ge=1, le=2**24)
    """Blocks on each device. Default: what fits."""
    state_interval: int = Field(default=2048, ge=16, le=2**20, multiple_of=16)
    """Tokens between the saved states of a recurrent model, where a prefix hit can end. Default: 2048."""
    dram: DRAMSettings | None = None
    """A tier in host memory. Default: none, or 256Mi for blocks on their way to and from `nvme`."""
    nvme: NVMeSettings | None = None
    """A tier on disk, which outlives the engine. Default: none."""
    restore: Literal["Auto", "Always"] = "Auto"
    """Auto, the default, recomputes a prefix where that is faster than reading a tier. Always reads."""

    @property
    def dram_bytes(self) -> int:
        """The host memory that the tiers take."""
        if self.dram is not None:
            return to_bytes(self.dram.size)
        return STAGING_BYTES if self.nvme is not None else 0
