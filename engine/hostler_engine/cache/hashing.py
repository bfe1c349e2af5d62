# SPDX-License-Identifier: Apache-2.0
"""The hash chain that names a block by its tenant and by every token up to its end."""

import struct
from hashlib import sha256


class HashChain:
    """The hashes of a sequence's full blocks. They are the same in every process and on every host."""

    def __init__(self, salt: str, block_size: int) -> None:
        self.hashes: list[bytes] = []
        # A block's input starts with another byte than a salt's, so that no salt can pose as a prefix.
        self._last = sha256(b"S" + salt.encode()).digest()
        self._block_size = block_size
        self._pack = struct.Struct(f"<{block_size}I").pack

    def extend(self, tokens: list[int], blocks: int) -> None:
        """Hashes on until the first `blocks` blocks of `tokens` are covered."""
        size = self._block_size
        for start in range(len(self.hashes) * size, blocks * size, size):
            self._last = sha256(b"B" + self._last + self._pack(*tokens[start : start + size])).digest()
            self.hashes.append(self._last)


def state_hashes(block_hash: bytes, count: int) -> list[bytes]:
    """Of the blocks that hold the recurrent state at a block's end."""
    return [sha256(b"T" + block_hash + struct.pack("<I", part)).digest() for part in range(count)]
