# SPDX-License-Identifier: Apache-2.0
"""The format of an entry: one block's bytes, then a page that holds their checksum."""

import json
from collections.abc import Mapping
from hashlib import sha256

import torch
import xxhash

from hostler_engine.cache.files import NAMESPACE_PREFIX
from hostler_kernels.runtime.rounding import ceil_div

FORMAT_VERSION = 1
PAGE_BYTES = 4096  # direct I/O moves whole pages


class EntryFormat:
    """An entry's size and checksum, and its namespace, which changes with what its bytes mean."""

    def __init__(self, abi: Mapping[str, str], block_bytes: int) -> None:
        described = json.dumps(
            {"format": FORMAT_VERSION, "groups": [block_bytes], "abi": dict(abi)}, sort_keys=True
        )
        self.namespace = NAMESPACE_PREFIX + sha256(described.encode()).hexdigest()[:32]
        self._block_bytes = block_bytes
        self.size = ceil_div(self._block_bytes, PAGE_BYTES) * PAGE_BYTES + PAGE_BYTES

    def write_checksum(self, key: bytes, entry: torch.Tensor) -> None:
        data = entry.numpy().data
        data[self._block_bytes :] = self._trailer(key, data)

    def is_intact(self, key: bytes, entry: torch.Tensor) -> bool:
        data = entry.numpy().data
        return bytes(data[self._block_bytes :]) == self._trailer(key, data)

    def _trailer(self, key: bytes, data: memoryview) -> bytes:
        checksum = xxhash.xxh3_128(self.namespace.encode() + key)  # so that a file under another name fails
        checksum.update(data[: self._block_bytes])
        return checksum.digest().rjust(self.size - self._block_bytes, b"\0")
