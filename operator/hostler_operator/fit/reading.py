# SPDX-License-Identifier: Apache-2.0
"""Reads a model's config and tensor headers. No weight is transferred."""

import asyncio
import re
import sys
from itertools import islice
from typing import Any

from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts, StoredTensor
from hostler_api.models import describe
from hostler_api.reasons import Reason
from hostler_operator.documents.json_text import load_json
from hostler_operator.documents.limits import MAX_BYTES, TOO_LARGE
from hostler_operator.documents.text import decode
from hostler_operator.fit.model_files import Files

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(rb':\s*+"([^"\\]{1,255}\.safetensors)"')
_MAX_TENSORS = 2_000_000
_MAX_SHARDS = 1024
_ENTRY_BYTES = 160  # for a tensor, in the index or a header
_AT_ONCE = 8


async def read_facts(files: Files, *, with_headers: bool, most_tensors: int = _MAX_TENSORS) -> ModelFacts:
    """Raises `HostlerError` for a model that is unreadable, damaged, unsupported or past a limit."""
    text = await files.start_of("config.json", MAX_BYTES + 1)
    if text is None:
        raise HostlerError(
            Reason.MODEL_NOT_FOUND, f"{files} has no config.json. Check the model and revision."
        )
    try:
        if len(text) > MAX_BYTES:
            raise ValueError(TOO_LARGE)
        model = describe(_json_object(text))
        tensors = await _Headers(files, most_tensors).read() if with_headers else {}
    except ValueError as error:
        cause = f"{files} has a damaged config, index or tensor header ({str(error)[:200]})."
        raise HostlerError(Reason.CORRUPT_WEIGHTS, f"{cause} Copy or download the model again.") from None
    return await asyncio.to_thread(ModelFacts.of, model, tensors)


class _Headers:
    def __init__(self, files: Files, most_tensors: int) -> None:
        self._files, self._most_tensors = files, most_tensors
        self._bytes_left = most_tensors * _ENTRY_BYTES
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._tensors: dict[str, StoredTensor] = {}

    async def read(self) -> dict[str, StoredTensor]:
        """Empty for a folder with the config alone."""
        shards = await self._shards()
        try:
            async with asyncio.TaskGroup() as reading:
                for shard in shards:
                    reading.create_task(self._read(shard))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return self._tensors

    async def _shards(self) -> set[str]:
        """Only the files' names are picked out, since a parsed index would take ten times its size."""
        if not (index := await self._files.start_of(_INDEX, self._bytes_left + 1)):
            return {"model.safetensors"}
        if len(index) > self._bytes_left:
            raise self._too_many()
        shards: set[str] = set()
        for match in islice(_SHARD.finditer(index), self._most_tensors):
            shards.add(name := match[1].decode())
            if len(shards) > _MAX_SHARDS or name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"the index must name at most {_MAX_SHARDS} files, inside the folder")
        if not shards or not index.rstrip().endswith(b"}"):
            raise ValueError("the index is cut short, or names no file")
        return shards

    async def _read(self, shard: str) -> None:
        async with self._turns:
            if (prefix := await self._files.start_of(shard, 8)) is None:
                return
            if (length := int.from_bytes(prefix, "little")) > MAX_BYTES:
                raise ValueError(f"{shard} is no safetensors file, or its header is too large")
            self._bytes_left -= length
            if self._bytes_left < 0:
                raise self._too_many()
            header = _json_object((await self._files.start_of(shard, 8 + length) or b"")[8:])
        header.pop("__metadata__", None)
        if len(self._tensors) + len(header) > self._most_tensors:
            raise self._too_many()
        self._tensors |= {name: _stored_tensor(name, entry) for name, entry in header.items()}

    def _too_many(self) -> HostlerError:
        message = f"{self._files} lists more than {self._most_tensors:,} tensors. Plan from its config alone."
        return HostlerError(Reason.UNSUPPORTED_MODEL, message)


def _stored_tensor(name: str, entry: object) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "data_offsets": [int(start), int(end)]} if 0 <= start <= end < 2**48:
            return StoredTensor(sys.intern(dtype), end - start)
    raise ValueError(f"{name!r:.100} has no type or place")


def _json_object(text: bytes) -> dict[str, Any]:
    if not isinstance(document := load_json(decode(text)), dict):
        raise ValueError("not a JSON object")
    return document
