# SPDX-License-Identifier: Apache-2.0
"""Reads a model's config and tensor headers, from a folder or a hub. No weight is transferred."""

import asyncio
import json
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter

from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts, StoredTensor
from hostler_api.models import describe
from hostler_api.reasons import Reason
from hostler_api.spec.model import ModelSpec

HUB = "https://huggingface.co"
_INDEX = "model.safetensors.index.json"
_MAX_JSON_BYTES = 64 * 2**20  # the index of a model with 200,000 tensors has about 20 MiB
_MAX_SHARDS = 1024
_AT_ONCE = 8


def trusted_hub(model: ModelSpec, chart_mirror: str | None) -> str | None:
    """Where the operator may ask about a model. It calls no address that a manifest gives it."""
    if model.scheme != "hf" or model.mirror not in (None, chart_mirror):
        return None
    return (chart_mirror or HUB).rstrip("/")


class Files(Protocol):
    async def start_of(self, name: str, length: int) -> bytes | None:
        """The file's first bytes, or None if there is no such file."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    async def start_of(self, name: str, length: int) -> bytes | None:
        try:
            with (self._path / name).open("rb") as file:
                return file.read(length)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            message = f"Cannot read {self._path / name}: {error.strerror}."
            raise HostlerError(Reason.MODEL_ACCESS_DENIED, message) from None


class Repository:
    def __init__(self, client: httpx.AsyncClient, hub: str, name: str, revision: str) -> None:
        self._client = client
        self._name = name
        self._url = f"{hub.rstrip('/')}/{name}/resolve/{quote(revision, safe='')}"

    def __str__(self) -> str:
        return self._name

    async def start_of(self, name: str, length: int) -> bytes | None:
        start = bytearray()
        try:
            url, headers = f"{self._url}/{quote(name, safe='')}", {"Range": f"bytes=0-{length - 1}"}
            async with self._client.stream("GET", url, headers=headers, follow_redirects=True) as response:
                if response.status_code == httpx.codes.NOT_FOUND:
                    return None
                async for piece in response.raise_for_status().aiter_bytes():
                    start += piece
                    if len(start) >= length:  # a mirror may ignore the range
                        break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # The error's own text has the URL, which may hold a password.
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
            cause = f"HTTP {status}" if status else type(error).__name__
            message = (
                f"Cannot read {name} of {self._name} ({cause}). Check its name, HF_TOKEN and the mirror."
            )
            raise HostlerError(Reason.MODEL_DOWNLOAD_FAILED, message) from None
        return bytes(start[:length])


class _Index(BaseModel):
    weight_map: dict[str, str]


class _Entry(BaseModel):
    dtype: str
    data_offsets: tuple[int, int]


_HEADER = TypeAdapter(dict[str, _Entry])


async def read_facts(files: Files, *, with_headers: bool) -> ModelFacts:
    """Raises `HostlerError` for a model that is unreadable, damaged or unsupported."""
    text = await files.start_of("config.json", _MAX_JSON_BYTES)
    if text is None:
        raise HostlerError(
            Reason.MODEL_NOT_FOUND, f"{files} has no config.json. Check the model and revision."
        )
    try:
        config = _json_object(text)
        model = describe(config)
        tensors = await _tensors(files) if with_headers else {}
    except (ValueError, RecursionError):
        message = f"{files} has a damaged config, index or tensor header. Copy or download the model again."
        raise HostlerError(Reason.CORRUPT_WEIGHTS, message) from None
    return ModelFacts.of(model, tensors)


async def _tensors(files: Files) -> dict[str, StoredTensor]:
    """Empty for a folder with the config alone."""
    index = await files.start_of(_INDEX, _MAX_JSON_BYTES)
    shards = set(_Index.model_validate_json(index).weight_map.values()) if index else {"model.safetensors"}
    if len(shards) > _MAX_SHARDS:
        raise ValueError("too many shards")
    turns = asyncio.Semaphore(_AT_ONCE)

    async def read(shard: str) -> dict[str, StoredTensor]:
        async with turns:
            return await _header(files, shard)

    headers = await asyncio.gather(*map(read, shards), return_exceptions=True)  # none outlives the client
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        if isinstance(header, BaseException):
            raise header
        tensors |= header
    return tensors


async def _header(files: Files, shard: str) -> dict[str, StoredTensor]:
    if (prefix := await files.start_of(shard, 8)) is None:
        return {}
    if (length := int.from_bytes(prefix, "little")) > _MAX_JSON_BYTES:
        raise ValueError("not a safetensors file")
    header = _json_object((await files.start_of(shard, 8 + length) or b"")[8:])
    header.pop("__metadata__", None)
    entries = _HEADER.validate_python(header)
    return {name: StoredTensor(e.dtype, e.data_offsets[1] - e.data_offsets[0]) for name, e in entries.items()}


def _json_object(text: bytes) -> dict[str, Any]:
    if not isinstance(document := json.loads(text), dict):
        raise ValueError("not an object")
    return document
