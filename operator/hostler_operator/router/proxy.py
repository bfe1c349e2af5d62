# SPDX-License-Identifier: Apache-2.0
"""The HTTP server that the prefix router and the gateway share: forwarding, retrying and draining."""

import asyncio
import contextlib
import logging
import resource
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NoReturn

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hostler_api.api_keys import CHALLENGE_HEADER, PROOF_HEADER, TOKEN_VARIABLE
from hostler_api.errors import HostlerError
from hostler_api.gateway_config import HEALTH_PATH
from hostler_api.http_errors import HttpError
from hostler_api.reasons import Reason
from hostler_operator.router.balancer import ReplicaPool
from hostler_operator.router.body_reader import Summarizer, read_body
from hostler_operator.router.reply import Reply
from hostler_operator.router.upstream import Body, Connection, UnverifiedAddressError, Upstream

_MAX_REPLICAS_TRIED = 2
_REPLICA_CONNECTION_SECONDS = 600
SERVICE_CONNECTION_SECONDS = 1  # A kept connection must not long outlast a replica's place in the Service.
_DRAIN_DELAY_SECONDS = 5  # kube-proxy and gateways need this long to learn of the pod's end.
_PROBE_SECONDS = 1
_PROBE_TIMEOUT_SECONDS = 3
_NO_PROOF = (
    "%s gives no proof of being a replica, so it is another pod or an engine of 0.1.0. "
    "Requests go through %s meanwhile, with no prefix affinity"
)
_log = logging.getLogger(__name__)


class Proxy(ABC):
    retried_statuses: Sequence[int] = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

    def __init__(self) -> None:
        self.is_draining = False
        self.num_in_flight = 0
        self.upstream = Upstream()
        self.summarizer = Summarizer()

    @abstractmethod
    def health(self) -> dict[str, int]: ...

    @abstractmethod
    async def answer(self, reply: Reply) -> None:
        """Answers a request, or raises HttpError."""

    async def aclose(self) -> None:
        self.upstream.close()
        await self.summarizer.aclose()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.path == HEALTH_PATH:
            return web.json_response(self.health())
        reply = Reply(request, lambda: self.is_draining)
        self.num_in_flight += 1
        try:
            with contextlib.suppress(ConnectionError):  # The client has left.
                try:
                    await self.answer(reply)
                except HttpError as error:
                    await reply.fail(error)
        finally:
            reply.stop_pinging()
            self.num_in_flight -= 1
        return reply.response

    @asynccontextmanager
    async def forward(
        self,
        reply: Reply,
        pool: ReplicaPool,
        replicas: Sequence[str],
        headers: Sequence[tuple[str, str]],
        body: Body,
    ) -> AsyncIterator[Connection | None]:
        """Tries the best of `replicas` and then the Service, and gives the answer, or None if none came."""
        method, target = reply.request.method, reply.request.rel_url.raw_path_qs
        tried = [(address, False) for address in replicas[:_MAX_REPLICAS_TRIED]]
        for address, is_last in [*tried, (pool.service, True)]:
            lifetime = SERVICE_CONNECTION_SECONDS if is_last else _REPLICA_CONNECTION_SECONDS
            with pool.track_request(address):
                try:
                    answer = await self.upstream.request(
                        address,
                        method,
                        target,
                        headers,
                        body,
                        lifetime=lifetime,
                        token=None if is_last or pool.has_old_engine else pool.token,
                    )
                except UnverifiedAddressError:
                    _log.warning(_NO_PROOF, address, pool.service)
                    pool.note_unverified_address()
                    continue
                except OSError as error:
                    _log.warning(
                        "Cannot reach %s for request %s: %s", address, reply.id, type(error).__name__
                    )
                    pool.eject(address)
                    continue
                try:
                    if is_last or answer.status not in self.retried_statuses:
                        yield answer
                        return
                finally:
                    self.upstream.release(answer)  # If the client has left, this ends the generation.
        yield None

    async def drain_at_signal(self) -> None:
        """Returns once SIGTERM has come and the last request has ended."""
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await stop.wait()
        self.is_draining = True
        await asyncio.sleep(_DRAIN_DELAY_SECONDS)
        while self.num_in_flight:  # The pod's grace period bounds this.
            await asyncio.sleep(0.1)


def no_replica() -> HttpError:
    return HttpError(503, "No replica is ready. Try again shortly.", code="no_replica")


class PrefixRouter(Proxy):
    """Forwards every request to one deployment, byte for byte and with its key."""

    def __init__(self, pool: ReplicaPool) -> None:
        super().__init__()
        self._pool = pool

    def health(self) -> dict[str, int]:
        return {"replicas": len(self._pool.addresses)}

    async def answer(self, reply: Reply) -> None:
        body = await read_body(reply.request)
        replicas = self._pool.candidates((await self.summarizer.summarize(body)).affinity)
        async with self.forward(reply, self._pool, replicas, reply.request_headers(), [body]) as answer:
            if answer is None:
                raise no_replica()
            await reply.relay(answer)

    async def watch_for_old_engines(self) -> NoReturn:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if self._pool.has_unverified_address or self._pool.has_old_engine:
                await self.challenge_service()

    async def challenge_service(self) -> None:
        """Keeps the affinity of a deployment whose pods have outlasted an upgrade, and can give no proof.

        The Service leads only to real replicas, so no other pod can get the proof waived.
        """
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                answer = await self.upstream.request(
                    self._pool.service, "GET", "/ready", [(CHALLENGE_HEADER, "any")], lifetime=0
                )
            self.upstream.release(answer)
            # An error may come from a mesh's sidecar.
            if answer.status == HTTPStatus.OK and answer.header(PROOF_HEADER) is None:
                self._pool.note_old_engine()


def _is_no_fault_of_a_client(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with a traceback and the line at fault, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


@asynccontextmanager
async def listen(
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]],
    host: str | None,
    port: int,
    flag: str = "--port",
) -> AsyncIterator[None]:
    logging.getLogger("aiohttp.server").addFilter(_is_no_fault_of_a_client)
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, auto_decompress=False)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            message = f"Cannot listen on port {port}: {error.strerror}. Choose another {flag}."
            raise HostlerError(Reason.INVALID_CONFIG, message) from None
        yield
    finally:
        await runner.cleanup()


def allow_open_files() -> None:
    """Each stream takes two sockets, and a container may begin with a soft limit of 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def serve(replicas: str, fallback: str, port: int, token: str | None) -> None:
    """Runs a prefix router until SIGTERM, and then drains it."""
    allow_open_files()
    pool = ReplicaPool(f"{fallback}:{port}", f"{replicas}:{port}", token)
    if not token:
        _log.warning("%s is not set, so every request goes to %s", TOKEN_VARIABLE, fallback)
    router = PrefixRouter(pool)
    watches = [asyncio.create_task(pool.discover()), asyncio.create_task(router.watch_for_old_engines())]
    async with contextlib.aclosing(router), listen(router.handle, None, port):
        await router.drain_at_signal()
    for watch in watches:
        watch.cancel()
