# SPDX-License-Identifier: Apache-2.0
"""A gateway's models: what each has in flight, and the requests that are held while one sleeps."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterator
from http import HTTPStatus

from hostler_api.durations import seconds
from hostler_api.gateway_config import Activity, Backend, GatewayConfig, Holding, ModelActivity
from hostler_api.http_errors import HttpError
from hostler_api.quantity import to_bytes
from hostler_api.quota import Quota
from hostler_operator.router.balancer import ReplicaPool
from hostler_operator.router.proxy import SERVICE_CONNECTION_SECONDS, no_replica
from hostler_operator.router.upstream import Upstream

_PROBE_SECONDS = 0.2
_PROBE_TIMEOUT_SECONDS = 3
_HELD_BYTES = 64 * 2**20  # Of all models together, unless one alone may hold more.


def _location(backend: Backend) -> tuple[str, str | None, str | None]:
    return backend.service, backend.replicas, backend.token


class Model:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.pool = ReplicaPool(*_location(backend))
        self.in_flight = 0
        self.last_used: float | None = None
        self.held: dict[asyncio.Future[bool], float] = {}
        """What ends each held request's wait, and since when it waits."""
        self.held_bytes = 0
        self.prober: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.in_flight += 1
        self.last_used = time.monotonic()
        try:
            yield
        finally:
            self.in_flight -= 1
            self.last_used = time.monotonic()

    def release_held(self, *, is_ready: bool) -> None:
        for release in self.held:
            if not release.done():
                release.set_result(is_ready)

    @property
    def is_asleep(self) -> bool:
        """Whether requests wait for it, so that a further one need not try the replicas."""
        return any(not release.done() for release in self.held)


class Models:
    def __init__(self, upstream: Upstream) -> None:
        self.by_name: dict[str, Model] = {}
        self.by_deployment: dict[str, Model] = {}
        self._upstream = upstream
        self._holding = Holding()
        self._held_bytes = Quota()
        self._started = time.monotonic()
        self._cursor = uuid.uuid4().hex
        self._wanted = asyncio.Event()

    def configure(self, config: GatewayConfig) -> None:
        """The held requests of a model that changes or goes are released, to be judged anew."""
        earlier = self.by_deployment
        self._holding = config.holding
        self.by_name = {}
        self.by_deployment = {}
        for backend in config.backends:
            model = earlier.pop(backend.deployment, None) or Model(backend)
            self.by_deployment[backend.deployment] = model
            if backend != model.backend:
                if _location(backend) != _location(model.backend):
                    model.pool = ReplicaPool(*_location(backend))
                model.backend = backend
                model.release_held(is_ready=False)
            for name in backend.names:
                self.by_name.setdefault(name, model)
        for model in earlier.values():
            model.release_held(is_ready=False)

    async def hold(self, model: Model, body_bytes: int, since: float) -> bool:
        """Returns True once a replica is ready, or False if the model's config changes first.

        `since` is when the request first found no replica.
        """
        self._check_may_hold(model, body_bytes)
        deployment = model.backend.deployment
        if not model.held:
            self._announce()
        release: asyncio.Future[bool] = asyncio.Future()
        model.held[release] = since
        model.held_bytes += body_bytes
        self._held_bytes.take(deployment, body_bytes)
        model.prober = model.prober or asyncio.create_task(self._keep_probing(model))
        timeout = self._holding.timeout
        try:
            async with asyncio.timeout(since + seconds(timeout) - time.monotonic()):
                return await release
        except TimeoutError:
            message = f"{deployment} did not wake within {timeout}. {model.backend.obstacle or ''}"
            raise HttpError(503, message.strip(), code="hold_timeout") from None
        finally:
            del model.held[release]
            if not model.held:
                model.prober.cancel()
                model.prober = None
            model.held_bytes -= body_bytes
            self._held_bytes.release(deployment, body_bytes)

    async def activity(self, after: str | None, wait_seconds: float) -> Activity:
        if after == self._cursor:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), wait_seconds)
        now = time.monotonic()
        models = {
            deployment: ModelActivity(
                held=len(model.held),
                in_flight=model.in_flight,
                idle_seconds=0 if model.in_flight else now - model.last_used,
                held_seconds=now - min(model.held.values(), default=now),
            )
            for deployment, model in self.by_deployment.items()
            if model.last_used is not None
        }
        return Activity(cursor=self._cursor, uptime_seconds=now - self._started, models=models)

    def _check_may_hold(self, model: Model, body_bytes: int) -> None:
        backend = model.backend
        if backend.cannot_wake is not None:
            self._announce()
            raise HttpError(
                503, f"{backend.deployment} cannot wake. {backend.cannot_wake}", code="cannot_wake"
            )
        if not backend.may_sleep:
            raise no_replica()
        most_bytes = to_bytes(self._holding.max_bytes)
        if len(model.held) >= self._holding.max_requests:
            bound = f"{self._holding.max_requests:,} requests already wait for it"
        elif model.held_bytes + body_bytes > most_bytes:
            bound = f"the requests that wait for it may have only {self._holding.max_bytes} together"
        elif not self._held_bytes.admits(backend.deployment, body_bytes, max(_HELD_BYTES, most_bytes)):
            bound = "the gateway has no room for more of its requests"
        else:
            return
        error = HttpError(429, f"{backend.deployment} is not awake, and {bound}.", code="hold_full")
        error.headers["Retry-After"] = "5"
        raise error

    def _announce(self) -> None:
        self._cursor = uuid.uuid4().hex
        self._wanted.set()
        self._wanted = asyncio.Event()

    async def _keep_probing(self, model: Model) -> None:
        """Probes overlap, since a node limits how often it refuses a connection, and drops the others."""
        async with asyncio.TaskGroup() as probes:
            while True:
                await asyncio.sleep(_PROBE_SECONDS)
                probes.create_task(self._probe(model))

    async def _probe(self, model: Model) -> None:
        """Asks the Service, since DNS may go on saying for half a minute that there is no replica."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                answer = await self._upstream.request(
                    model.pool.service, "GET", "/ready", lifetime=SERVICE_CONNECTION_SECONDS
                )
            self._upstream.release(answer)
            if answer.status == HTTPStatus.OK:
                model.release_held(is_ready=True)
