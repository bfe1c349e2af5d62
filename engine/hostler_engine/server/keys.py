# SPDX-License-Identifier: Apache-2.0
"""The API keys that may come in."""

import hashlib
import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)

KEY_VARIABLE = "HOSTLER_API_KEY"


def environment_without_key() -> dict[str, str]:
    """For the processes that run what a model's files say."""
    return {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}


class Keys:
    """From a file, one on each line, or else from the environment. With neither, the API is open."""

    def __init__(self, file: str | None) -> None:
        self._file = None if file is None else Path(file)
        self._variable = os.environb.get(KEY_VARIABLE.encode())
        self._content: bytes | None = None
        self._digests: set[bytes] = set()
        self.required = file is not None or self._variable is not None
        if self.required:
            self._refresh()

    def accepts(self, key: bytes) -> bool:
        self._refresh()
        return _digest(key) in self._digests  # comparing digests, the time taken says nothing of a key

    def _refresh(self) -> None:
        # A Secret lives in memory, so reading it each time is cheap, and a revoked key dies at once.
        try:
            content = self._file.read_bytes() if self._file else self._variable or b""
        except OSError:
            content = b""
        if content == self._content:
            return
        self._content = content
        lines = content.removeprefix(b"\xef\xbb\xbf").splitlines()
        self._digests = {_digest(line.strip()) for line in lines if line.strip()}
        source = self._file or KEY_VARIABLE
        if self._digests:
            logger.info("Accepting %d API keys from %s", len(self._digests), source)
        else:
            logger.warning("%s is empty or unreadable, so every request is refused", source)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
