# SPDX-License-Identifier: Apache-2.0
"""HTTP to the server under test. Each failure becomes an error that says what it means for the revision."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from hostler_api.api_keys import sign
from hostler_api.metrics import ALL_DRAFTS, PLAIN_MARK, QUALIFICATION_HEADER
from hostler_operator.http_clients import certificates, no_cookies
from hostler_operator.parsing.json_loader import load_json

RETRY_SECONDS = (1.0, 2.0)
MAX_REPLY_BYTES = 2 * 2**20  # A gate may hold two dozen replies.
MAX_REPLY_VALUES = 50_000
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)


class InterruptionError(Exception):
    """The server could not be asked. That is no evidence against it, and the run can be resumed."""


class BusyError(InterruptionError):
    """The server's queue is full, perhaps with the gates' own requests."""


class UnsupportedError(Exception):
    """The server or its model cannot do what a gate needs, so the gate is skipped."""


class FaultError(Exception):
    """The server answered wrongly, so the gate fails."""


@dataclass(frozen=True)
class Endpoint:
    """The server under test, and how to reach it."""

    url: str
    names: Sequence[str] = ()
    """The model names that must answer. The gates use the first. Default: those that the server lists."""
    key: str | None = field(default=None, repr=False)
    read_log: Callable[[], Awaitable[str]] | None = None
    """Returns the server's log, for the audit."""
    use_proxy: bool = False
    """Whether the environment's proxy settings apply."""
    token: str | None = field(default=None, repr=False)
    """The server's internal token, with which the gates may ask for all drafts."""

    @property
    def all_drafts_mark(self) -> str | None:
        return f"{ALL_DRAFTS} {sign(self.token, ALL_DRAFTS)}" if self.token else None


class Transport:
    """Sends a request with a body as POST and one without as GET, and bounds the size of every answer."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._http = httpx.AsyncClient(
            base_url=endpoint.url.rstrip("/").removesuffix("/v1"),
            timeout=httpx.Timeout(None, connect=10),
            trust_env=endpoint.use_proxy,
            verify=certificates(),
            headers={"Accept-Encoding": "identity"},
            cookies=no_cookies(),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def text(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        *,
        max_bytes: int = MAX_REPLY_BYTES,
        mark: str = PLAIN_MARK,
    ) -> str:
        """Returns the answer's text. It retries after any interruption but a timeout."""
        for delay in RETRY_SECONDS:
            try:
                return await self._text_once(path, body, max_bytes, mark)
            except InterruptionError as error:
                if isinstance(error.__cause__, TimeoutError):
                    raise
                await asyncio.sleep(delay)
        return await self._text_once(path, body, max_bytes, mark)

    async def json(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        *,
        max_bytes: int = MAX_REPLY_BYTES,
        max_values: int = MAX_REPLY_VALUES,
        mark: str = PLAIN_MARK,
    ) -> Any:
        text = await self.text(path, body, max_bytes=max_bytes, mark=mark)
        try:
            return load_json(text, max_values)
        except json.JSONDecodeError:
            raise FaultError(f"{path} did not answer with JSON: {self.excerpt(text)}") from None
        except ValueError as error:
            raise FaultError(f"the answer of {path} cannot be read: {error}") from None

    @asynccontextmanager
    async def stream(
        self,
        path: str,
        body: dict[str, Any] | None,
        *,
        max_bytes: int = MAX_REPLY_BYTES,
        mark: str = PLAIN_MARK,
    ) -> AsyncIterator[httpx.Response]:
        """Yields a response of status 200, and raises for any other. `mark` is the gates' header's value."""
        async with self._request(path, body, self.endpoint.key, mark) as response:
            if response.headers.get("Content-Encoding", "identity") != "identity":  # It could be a zip bomb.
                raise FaultError(f"{path} compressed its answer, which was not asked for")
            response.stream = _BoundedStream(response.stream, path, max_bytes)
            status = response.status_code
            if status == 200:
                yield response
                return
            cause = _error_message(await _read_text(response))
        raise _error_for(status, f"{path} answered {status}: {self.excerpt(cause)}")

    async def status_with_key(self, key: str | None, path: str, body: dict[str, Any]) -> int:
        """Returns the status of a request that carries `key` in place of the endpoint's own."""
        async with self._request(path, body, key) as response:
            if response.status_code in _TRANSIENT_STATUSES:
                raise InterruptionError(f"{path} answered {response.status_code}")
            return response.status_code

    def excerpt(self, text: str, length: int = 200) -> str:
        """Makes the server's words fit for a status line: short, printable, and without the key."""
        if self.endpoint.key:
            text = text.replace(self.endpoint.key, "[key]")
        words = " ".join(text[: 4 * length].split())
        return "".join(char if char.isprintable() else "?" for char in words[:length])

    async def _text_once(self, path: str, body: dict[str, Any] | None, max_bytes: int, mark: str) -> str:
        async with self.stream(path, body, max_bytes=max_bytes, mark=mark) as response:
            return await _read_text(response)

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None, key: str | None, mark: str = PLAIN_MARK
    ) -> AsyncIterator[httpx.Response]:
        headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        headers[QUALIFICATION_HEADER.encode()] = mark.encode()
        method = "GET" if body is None else "POST"
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._http.stream(method, path, json=body, headers=headers) as response,
            ):
                yield response
        except TimeoutError as error:
            raise InterruptionError(f"{path} did not answer within {self._timeout:g} s") from error
        except httpx.LocalProtocolError:  # Its own message would quote the header.
            raise InterruptionError("the API key holds characters that a header cannot") from None
        except httpx.RequestError as error:
            raise InterruptionError(f"{path} could not be reached: {error or type(error).__name__}") from None


class _BoundedStream(httpx.AsyncByteStream):
    def __init__(self, stream: Any, path: str, max_bytes: int) -> None:
        self._stream = stream
        self._path = path
        self._max_bytes = max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        received = 0
        async for chunk in self._stream:
            received += len(chunk)
            if received > self._max_bytes:
                raise FaultError(f"{self._path} sent more than {self._max_bytes // 2**20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


def _error_for(status: int, message: str) -> Exception:
    if status in (401, 403):  # Keys rotate, so this says nothing against the revision.
        return InterruptionError(f"{message} (the API key is missing or wrong)")
    if status == 429:
        return BusyError(message)
    if status in _TRANSIENT_STATUSES:
        return InterruptionError(message)
    if status < 500 or status == 501:
        return UnsupportedError(message)
    return FaultError(message)


async def _read_text(response: httpx.Response) -> str:
    return (await response.aread()).decode(errors="replace")


def _error_message(body: str) -> str:
    """Returns the message of an error in OpenAI's form, or else the whole body."""
    try:
        return str(load_json(body, MAX_REPLY_VALUES)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body
