# SPDX-License-Identifier: Apache-2.0
"""The HTTP client for replicas: kept connections, whose answers go from the socket straight to a callback.

A general client wakes a task for each token, which costs more than the socket's read and write together. A
token usually comes as one whole chunk in one read, and then it passes as it is, unparsed and uncopied.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, cast

import httptools

from hostler_api.api_keys import CHALLENGE_HEADER, NOT_SERVING, PROOF_HEADER, replica_proof

Body = Sequence[bytes | bytearray | memoryview]

_CONNECT_SECONDS = 2
_IDLE_SECONDS = 4  # vLLM closes a connection after 5.
_MAX_UNREAD_BYTES = 2**16
# How a read of each length begins, if it is exactly one chunk.
_CHUNK_HEADS = {len(head := b"%x\r\n" % size) + size + 2: head for size in range(1, 2**10)}


class UnverifiedAddressError(ConnectionError):
    """Whoever has the address has not proven to be one of the deployment's replicas."""


class Peer(NamedTuple):
    address: str
    token: str | None
    """That of the deployment whose replica must be there. A Service needs none, since Kubernetes vouches."""


class Connection(asyncio.Protocol):
    """A connection to a replica, with the `status` and `headers` of its latest answer."""

    def __init__(self, peer: Peer, lifetime: float) -> None:
        self.peer = peer
        self.status = 0
        self.headers: list[tuple[str, str]] = []
        self.idle_timer: asyncio.TimerHandle | None = None
        self._expiry = time.monotonic() + lifetime
        self._pieces: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)
        self._changed = asyncio.Event()
        self._sink: Callable[[bytes], bool] | None = None
        self._chunk_sink: Callable[[bytes, int], bool] | None = None
        self._has_ended_chunk = False
        self._is_between_chunks = False
        self._unread_bytes = 0
        self._expects_body = True
        self._ends_at_close = False
        self._keeps_alive = False
        self._is_complete = True
        self._is_lost = False

    @property
    def is_reusable(self) -> bool:
        # A replica may refuse a request before it has read all of it.
        is_idle = self._is_complete and not self._is_lost and not self._transport.get_write_buffer_size()
        return is_idle and self._keeps_alive and time.monotonic() < self._expiry

    def header(self, name: str) -> str | None:
        return next((value for key, value in self.headers if key.lower() == name), None)

    async def ask(self, method: str, target: str, headers: Iterable[tuple[str, str]], body: Body) -> None:
        """Sends a request, and waits for the head of its answer."""
        self.status = 0
        self.headers = []
        self._pieces.clear()
        self._unread_bytes = 0
        self._expects_body = method != "HEAD"
        self._is_complete = self._has_ended_chunk = self._is_between_chunks = False
        lines = [f"{method} {target} HTTP/1.1", f"Host: {self.peer.address}"]
        lines += [f"{name}: {value}" for name, value in headers]
        lines.append(f"Content-Length: {sum(map(len, body))}\r\n\r\n")
        if not self._is_lost:
            self._transport.resume_reading()
            self._transport.writelines(["\r\n".join(lines).encode(errors="surrogateescape"), *body])
        while not self.status:
            await self._wait()

    async def pipe(
        self,
        sink: Callable[[bytes], bool],
        drain: Callable[[], Awaitable[None]],
        chunk_sink: Callable[[bytes, int], bool] | None = None,
    ) -> None:
        """Gives `sink` the body as it comes. Once that returns False, nothing is read until `drain` ends.

        A read that is exactly one chunk is first offered to `chunk_sink`, with its framing and the offset of
        its content. That returns whether it has taken the chunk.
        """
        try:
            while True:
                self._sink = sink
                self._chunk_sink = chunk_sink
                self._unread_bytes = 0
                if not self._is_lost:
                    self._transport.resume_reading()
                self._deliver()
                if self._is_complete:
                    return
                if self._sink is not None:
                    await self._wait()
                if self._sink is None:
                    await drain()
        finally:
            self._sink = self._chunk_sink = None

    async def read(self, limit: int) -> bytes:
        """Returns a short body, or the beginning of a long one."""
        while not self._is_complete and self._unread_bytes < min(limit, _MAX_UNREAD_BYTES):
            await self._wait()
        return b"".join(self._pieces)[:limit]

    def close(self) -> None:
        """If the answer is not complete, this ends its generation."""
        self._is_lost = True
        self._transport.abort()

    async def _wait(self) -> None:
        if self._is_lost:
            raise ConnectionResetError(f"{self.peer.address} closed the connection")
        self._changed.clear()
        await self._changed.wait()

    def _deliver(self) -> None:
        if self._pieces and self._sink is not None:
            data = b"".join(self._pieces)
            self._pieces.clear()
            if not self._sink(data):
                self._sink = self._chunk_sink = None
                self._transport.pause_reading()
                self._changed.set()

    # The event loop calls the next three methods, and the parser the others.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._is_between_chunks and (take := self._chunk_sink) is not None:
            head = _CHUNK_HEADS.get(len(data))
            if head and data.startswith(head) and data.endswith(b"\r\n") and take(data, len(head)):
                return  # The parser was between two chunks, and still is.
        if self._is_complete:  # Bytes that nobody asked for must not pass for the next client's answer.
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        self._is_between_chunks = self._has_ended_chunk and data.endswith(b"\n") and not self._is_complete
        if self._sink is not None:
            self._deliver()
            return
        self._changed.set()
        self._unread_bytes += len(data)
        if self._unread_bytes >= _MAX_UNREAD_BYTES and not self.status:
            self.close()
        elif self._unread_bytes >= _MAX_UNREAD_BYTES and not self._is_complete:
            self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status and self._ends_at_close and exc is None and not self._is_lost:
            self._is_complete = True
        self._is_lost = True
        self._changed.set()

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name.decode("latin-1"), value.decode("latin-1")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.headers = []
            return
        self.status = status
        self._keeps_alive = self._expects_body and self._parser.should_keep_alive()
        self._ends_at_close = not (self.header("content-length") or self.header("transfer-encoding"))
        self._is_complete = not self._expects_body

    def on_chunk_header(self) -> None:
        self._has_ended_chunk = False

    def on_chunk_complete(self) -> None:
        self._has_ended_chunk = True

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.status:
            self._is_complete = True
            self._changed.set()


class Upstream:
    """The idle connections. One that is proven for a deployment takes no request for another."""

    def __init__(self) -> None:
        self._idle: dict[Peer, dict[Connection, None]] = {}

    async def request(
        self,
        address: str,
        method: str,
        target: str,
        headers: Sequence[tuple[str, str]] = (),
        body: Body = (),
        *,
        lifetime: float,
        token: str | None = None,
    ) -> Connection:
        """Returns a connection whose answer has begun, for `release`. Raises OSError if there is none.

        A new connection takes no further request after `lifetime` seconds. With `token`, it takes none
        before its other end has proven to have that token.
        """
        peer = Peer(address, token)
        connection = self._take_idle(peer)
        while True:
            is_kept = connection is not None
            connection = connection or await _connect(peer, lifetime)
            try:
                await connection.ask(method, target, headers, body)
            except BaseException as error:
                connection.close()
                if not (is_kept and isinstance(error, OSError)):
                    raise
                connection = None  # The replica closed it as the request went out.
            else:
                return connection

    def release(self, connection: Connection) -> None:
        if connection.is_reusable:
            self._idle.setdefault(connection.peer, {})[connection] = None
            loop = asyncio.get_running_loop()
            connection.idle_timer = loop.call_later(_IDLE_SECONDS, self._discard, connection)
        else:
            connection.close()

    def close(self) -> None:
        for connection in [connection for idle in self._idle.values() for connection in idle]:
            self._discard(connection)

    def _take_idle(self, peer: Peer) -> Connection | None:
        while idle := self._idle.get(peer):
            connection = next(reversed(idle))
            self._forget(connection)
            if connection.is_reusable:
                return connection
            connection.close()
        return None

    def _discard(self, connection: Connection) -> None:
        self._forget(connection)
        connection.close()

    def _forget(self, connection: Connection) -> None:
        if connection.idle_timer is not None:
            connection.idle_timer.cancel()
        idle = self._idle[connection.peer]
        del idle[connection]
        if not idle:
            del self._idle[connection.peer]


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


async def _connect(peer: Peer, lifetime: float) -> Connection:
    connection = Connection(peer, lifetime)
    async with asyncio.timeout(_CONNECT_SECONDS):
        await asyncio.get_running_loop().create_connection(lambda: connection, *host_and_port(peer.address))
        if peer.token is not None:
            try:
                await _challenge(connection, peer.token)
            except BaseException:
                connection.close()
                raise
    return connection


async def _challenge(connection: Connection, token: str) -> None:
    """A connection stays with the pod that accepted it, so one proof covers all of its requests."""
    challenge = secrets.token_hex(16)
    await connection.ask("GET", "/ready", [(CHALLENGE_HEADER, challenge)], ())
    if connection.header(PROOF_HEADER) == NOT_SERVING:
        raise ConnectionRefusedError(f"{connection.peer.address} is not in the Service")
    # A challenge serves once, so the time that the comparison takes tells nothing of use.
    if connection.header(PROOF_HEADER) != replica_proof(
        token, challenge, *host_and_port(connection.peer.address)
    ):
        raise UnverifiedAddressError(connection.peer.address)
    await connection.read(_MAX_UNREAD_BYTES)
    if not connection.is_reusable:
        raise ConnectionResetError(f"{connection.peer.address} takes no further request")
