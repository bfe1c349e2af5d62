# SPDX-License-Identifier: Apache-2.0
"""`spec.kvCache`: the size and layout of the KV cache."""

from typing import Literal

from pydantic import Field

from hostler_api.schema import Schema


class KVCacheSettings(Schema):
    """The size and layout of the KV cache."""

    block_size: Literal[16, 32, 64, 128, 256] = 64
    """Tokens in one block. Default: 64."""
    blocks: int | None = Field(default=None, ge=1, le=2**24)
    """Blocks on each device. Default: what fits."""
