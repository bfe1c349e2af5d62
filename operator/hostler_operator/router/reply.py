# SPDX-License-Identifier: Apache-2.0
"""The answer to one client: a replica's, relayed as it comes, or an error in the API's own form."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

from aiohttp import web

from hostler_api.http_errors import HttpError
from hostler_api.request_ids import ID_HEADERS, REQUEST_ID_HEADER, request_id
from hostler_operator.router.upstream import Connection

CLIENT_LEFT = 499
PING_SECONDS = 10.0
_HOP_BY_HOP_HEADERS = {
    *("connection", "expect", "host", "keep-alive", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
}
_SSE_HEADERS = [
    ("content-type", "text/event-stream; charset=utf-8"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
]
_MAX_UNSENT_BYTES = 2**17  # It must exceed the transport's high-water mark, or a drain would not wait.
_MAX_ERROR_BYTES = 2**14


class Reply:
    def __init__(self, request: web.Request, is_draining: Callable[[], bool]) -> None:
        self.request = request
        self.id = request_id(request.headers.get(REQUEST_ID_HEADER))
        self.status = CLIENT_LEFT
        """What became of the request, which may differ from the status that began a stream."""
        self.response = web.StreamResponse()
        self._is_draining = is_draining
        self._pinger: asyncio.Task[None] | None = None

    def request_headers(self, without: Iterable[str] = ()) -> list[tuple[str, str]]:
        """Returns the client's headers to pass on, with exactly one request id."""
        dropped = {*_HOP_BY_HOP_HEADERS, REQUEST_ID_HEADER, "content-length", *without}
        kept = [(name, value) for name, value in self.request.headers.items() if name.lower() not in dropped]
        return [*kept, (REQUEST_ID_HEADER, self.id)]

    def keep_alive(self) -> None:
        """Sends a stream's comments until it is answered. Before the first, an error still has its status."""
        self._pinger = self._pinger or asyncio.create_task(self._ping())

    def stop_pinging(self) -> None:
        if self._pinger is not None:
            self._pinger.cancel()

    async def send_json(self, document: object, status: int = 200, **headers: str) -> None:
        body = json.dumps(document).encode()
        headers |= {"content-type": "application/json", "content-length": str(len(body))}
        await self._begin(status, headers.items())
        await self.response.write_eof(body)
        self.status = status

    async def fail(self, error: HttpError) -> None:
        self.stop_pinging()
        if self.response.prepared:
            await self.response.write_eof(_error_events(self.request.path, error))
            self.status = error.status
        else:
            await self.send_json(error.for_path(self.request.path), error.status, **error.headers)

    async def relay(
        self,
        answer: Connection,
        edit: Callable[[bytes], bytes] | None = None,
        may_pass: Callable[[bytes, int], bool] | None = None,
    ) -> None:
        """`edit` sees each piece of the body, and then an empty one, and returns what to send for each.

        It does not see a chunk that `may_pass` accepts, given the chunk and the offset of its content.
        """
        self.stop_pinging()
        if not self.response.prepared:
            headers = [pair for pair in answer.headers if pair[0].lower() not in _HOP_BY_HOP_HEADERS]
            if edit is not None and is_event_stream(answer):
                headers = [pair for pair in headers if pair[0].lower() != "content-length"]
            await self._begin(answer.status, headers)
        elif answer.status != HTTPStatus.OK:
            raise await _refusal_in(answer)
        transport = self.request.transport
        if transport is None:
            return
        is_chunked = "transfer-encoding" in self.response.headers

        def send(data: bytes) -> bool:
            """Writes past aiohttp, whose own `write` would need a task to be woken for each token."""
            if edit is not None:
                data = edit(data)
            if transport.is_closing():
                return False
            if data:
                transport.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)
            return transport.get_write_buffer_size() < _MAX_UNSENT_BYTES

        def send_chunk(chunk: bytes, start: int) -> bool:
            if transport.is_closing() or transport.get_write_buffer_size() >= _MAX_UNSENT_BYTES:
                return False
            if may_pass is not None and not may_pass(chunk, start):
                return False
            transport.write(chunk)
            return True

        takes_chunks = is_chunked and (edit is None or may_pass is not None)
        try:
            await answer.pipe(send, self.request.writer.drain, send_chunk if takes_chunks else None)
        except ConnectionError:
            self.status = CLIENT_LEFT if transport.is_closing() else HTTPStatus.BAD_GATEWAY.value
            transport.abort()  # An answer that was cut must not look complete.
        else:
            send(b"")
            self.status = answer.status
            await self.response.write_eof()

    async def _begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self.response.set_status(status)
        self.response.headers.extend(headers)
        for name in ID_HEADERS:
            self.response.headers.setdefault(name, self.id)
        if self._is_draining() or status == HTTPStatus.REQUEST_TIMEOUT:
            self.response.force_close()
        await self.response.prepare(self.request)

    async def _ping(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(PING_SECONDS)
                if not self.response.prepared:
                    await self._begin(HTTPStatus.OK, _SSE_HEADERS)
                await self.response.write(b": ping\n\n")


def is_event_stream(answer: Connection) -> bool:
    return (answer.header("content-type") or "").startswith("text/event-stream")


async def _refusal_in(answer: Connection) -> HttpError:
    try:
        error = json.loads(await answer.read(_MAX_ERROR_BYTES))["error"]
        return HttpError(
            answer.status, str(error["message"]), param=error.get("param"), code=error.get("code")
        )
    except (ValueError, RecursionError, LookupError, TypeError, ConnectionError):
        return HttpError(answer.status, f"The model answered with the status {answer.status}.")


def _error_events(path: str, error: HttpError) -> bytes:
    """Ends a stream that has had only comments, such that each API's clients raise the error."""

    def named(event: dict[str, Any]) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    if path == "/v1/messages":
        return named(error.for_anthropic()).encode()
    document = error.for_openai()
    if path != "/v1/responses":
        return f"data: {json.dumps(document)}\n\ndata: [DONE]\n\n".encode()
    # OpenAI's SDK raises at the first event, and agents that parse the stream themselves wait for the second.
    failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": error.message}}
    events = [
        document["error"] | document | {"type": "error", "sequence_number": 0},
        {"type": "response.failed", "sequence_number": 1, "response": failed},
    ]
    return "".join(map(named, events)).encode()
