# SPDX-License-Identifier: Apache-2.0
"""The first bytes of a model's files, from a folder or a hub."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

import httpx

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.documents.text import read_up_to

_MOST_REDIRECTS = 5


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
                return read_up_to(file, length)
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
            async with self._get(url, headers) as response:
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

    @asynccontextmanager
    async def _get(self, url: str, headers: dict[str, str]) -> AsyncIterator[httpx.Response]:
        """The hub keeps large files on other hosts. A redirect to one is followed only over HTTPS."""
        request = self._client.build_request("GET", url, headers=headers)
        hub = request.url.netloc
        for _ in range(_MOST_REDIRECTS + 1):
            async with aclosing(await self._client.send(request, stream=True)) as response:
                onward = response.next_request
                if onward is None or not (onward.url.scheme == "https" or onward.url.netloc == hub):
                    yield response
                    return
                request = onward
        raise httpx.TooManyRedirects("The hub redirects in a circle.")
