# SPDX-License-Identifier: Apache-2.0
"""The gateway: one endpoint for many deployments, which admits, routes, holds and counts each request."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec

from hostler_api.gateway_config import Backend, GatewayConfig
from hostler_api.http_errors import HttpError
from hostler_api.metrics import QUALIFICATION_HEADER, GatewayMetric
from hostler_api.quota import Quota
from hostler_operator.router.body_reader import read_body
from hostler_operator.router.instruments import HOLD_OUTCOMES, Instruments
from hostler_operator.router.models import Model, Models
from hostler_operator.router.proxy import Proxy
from hostler_operator.router.reply import Reply, is_event_stream
from hostler_operator.router.request_body import Fields, Summary
from hostler_operator.router.teams import KEY_HEADERS, NO_NAME, Client, LimitError, Teams
from hostler_operator.router.usage import Meter, Usage

_MODELS_PATH = "/v1/models"
_CHOICES_PATHS = ("/v1/chat/completions", "/v1/completions")
_GENERATING_PATHS = (*_CHOICES_PATHS, "/v1/responses", "/v1/messages")
_COUNTING_PATHS = ("/v1/responses/input_tokens", "/v1/messages/count_tokens", "/tokenize", "/detokenize")
# The meter could not read a compressed answer.
_WITHHELD_HEADERS = (*KEY_HEADERS, "cookie", "accept-encoding", QUALIFICATION_HEADER)
_BODY_BYTES = 96 * 2**20  # Of all requests that are neither held nor answered yet.
_SMALL_BODY_BYTES = 2**16  # It is never refused for room, since its connection's buffers take as much.
_MAX_NAMES_IN_ERROR = 40
_log = logging.getLogger(__name__)


@dataclass
class _Call:
    """One request, and what is known of it so far."""

    reply: Reply
    key_name: str = NO_NAME
    deployment: str = NO_NAME
    body: bytearray = field(default_factory=bytearray)
    reserved_bytes: int = 0
    held_since: float | None = None
    held_seconds: float = 0
    has_reached_model: bool = False
    """Whether a replica may be working on it, so that its tokens count."""
    usage: Usage = field(default_factory=Usage)

    @property
    def sender(self) -> str:
        """Whose share of the memory for bodies it takes."""
        return self.key_name if self.key_name != NO_NAME else self.reply.request.remote or NO_NAME


class Gateway(Proxy):
    # During a change of keys or of model names, some replicas know the new ones and some do not.
    retried_statuses = (*Proxy.retried_statuses, HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND)

    def __init__(self) -> None:
        super().__init__()
        self.admin_token: str | None = None
        self.teams = Teams()
        self.models = Models(self.upstream)
        self.instruments = Instruments(self.teams, self.models)
        self._body_bytes = Quota()
        self._created = int(time.time())

    def configure(self, config: GatewayConfig, key_files: Mapping[str, bytes]) -> None:
        self.admin_token = config.admin_token
        self.teams.configure(config, key_files)
        self.models.configure(config)
        self.instruments.start_at_zero()

    def health(self) -> dict[str, int]:
        return {"deployments": len(self.models.by_deployment)}

    async def answer(self, reply: Reply) -> None:
        call = _Call(reply)
        started = time.monotonic()
        cause = None
        try:
            await self._admit(call)
        except HttpError as error:
            cause = error.code
            if isinstance(error, LimitError):
                self.instruments.of(GatewayMetric.LIMITED, call.key_name, error.limit).inc()
            await reply.fail(error)
        finally:
            self._release_bytes(call)
            self.instruments.of(
                GatewayMetric.REQUESTS, call.key_name, call.deployment, str(reply.status)
            ).inc()
            _log_request(call, cause, time.monotonic() - started)

    async def _admit(self, call: _Call) -> None:
        request = call.reply.request
        client = self.teams.identify(request.headers)
        team = client.team
        call.key_name = team.name
        if request.method == "GET" and f"{request.path}/".startswith(f"{_MODELS_PATH}/"):
            await call.reply.send_json(self._describe(client, request.path[len(_MODELS_PATH) + 1 :]))
            return
        if request.path not in (*_GENERATING_PATHS, *_COUNTING_PATHS):
            raise HttpError(404, f"Not Found: {request.method} {request.path}")
        if request.method != "POST":
            error = HttpError(405, f"Method Not Allowed: {request.method} {request.path}")
            error.headers["Allow"] = "POST"
            raise error
        team.check_limits()
        team.in_flight += 1
        try:
            call.body = await read_body(request, lambda size: self._reserve_bytes(call, size))
            summary = await self.summarizer.summarize(call.body)
            if summary.fault is not None:
                raise HttpError(400, f"The body is not a valid request: {summary.fault}.")
            team.check_tokens()  # Others may have got in while the body came.
            await self._serve(call, client, summary)
        finally:
            team.in_flight -= 1

    async def _serve(self, call: _Call, client: Client, summary: Summary) -> None:
        """Sends the request on, and settles its tokens however it ends."""
        path = call.reply.request.path
        team = client.team
        model = self._find(client, summary.fields.model)
        call.deployment = model.backend.deployment
        meter = Meter(path, len(call.body), team.spend, hides_usage=_lacks_usage(path, summary.fields))
        if path in _GENERATING_PATHS:
            meter.charge_prompt()
        try:
            with model.in_use():
                while not await self._try_replicas(call, client, model, summary, meter):
                    await self._hold(call, model, summary.fields)
        finally:
            if call.has_reached_model and path in _GENERATING_PATHS:
                call.usage = meter.usage(is_complete=call.reply.status == HTTPStatus.OK)
                self.instruments.count_usage(team.name, call.deployment, call.usage)
            team.settle(call.usage.prompt + call.usage.output - meter.spent)

    async def _try_replicas(
        self, call: _Call, client: Client, model: Model, summary: Summary, meter: Meter
    ) -> bool:
        """Relays an answer, or returns False if no replica can give one."""
        reply, pool, backend = call.reply, model.pool, model.backend
        replicas = []
        if call.held_since is None:  # After a wait, DNS is likely to be behind.
            if model.is_asleep:
                return False
            await pool.refresh()
            replicas = pool.candidates(summary.affinity)
        headers = reply.request_headers(without=_WITHHELD_HEADERS)
        if backend.key_digests is not None:  # An open model's pods have no business knowing the key.
            headers.append(("Authorization", f"Bearer {client.key.decode(errors='surrogateescape')}"))
        body = _with_fields(
            call.body, summary, _added_fields(reply.request.path, summary.fields, client, backend)
        )
        call.has_reached_model = True
        async with self.forward(reply, pool, replicas, headers, body) as answer:
            call.has_reached_model = answer is not None and answer.status == HTTPStatus.OK
            is_unavailable = answer is not None and answer.status == HTTPStatus.SERVICE_UNAVAILABLE
            if answer is None or (is_unavailable and (backend.may_sleep or backend.cannot_wake)):
                return False
            if call.held_since is not None:
                self.instruments.of(GatewayMetric.HOLDS, call.deployment, "woke").inc()
                self.instruments.of(GatewayMetric.HOLD_TIME, call.deployment).observe(call.held_seconds)
            body.clear()  # A long stream does not keep its prompt in memory.
            call.body = bytearray()
            self._release_bytes(call)
            if is_event_stream(answer):
                await reply.relay(answer, meter.read_events, meter.read_token)
            else:
                await reply.relay(answer, meter.read_json)
        return True

    async def _hold(self, call: _Call, model: Model, fields: Fields) -> None:
        """Returns once a replica is ready."""
        call.held_since = call.held_since or time.monotonic()
        self._release_bytes(call)  # The body now counts against its model, so a flood leaves others room.
        if fields.stream and call.reply.request.path in _GENERATING_PATHS:
            call.reply.keep_alive()
        try:
            is_ready = False
            while not is_ready:
                is_ready = await self.models.hold(model, len(call.body), call.held_since)
                # The key may have been revoked meanwhile, or the model closed to it.
                client = self.teams.identify(call.reply.request.headers)
                if self._find(client, fields.model) is not model:
                    message = f"{call.deployment} no longer serves that name. Send the request again."
                    raise HttpError(503, message, code="no_replica")
        except (HttpError, asyncio.CancelledError) as error:
            outcome = error.code if isinstance(error, HttpError) else "left"
            if outcome in HOLD_OUTCOMES:
                self.instruments.of(GatewayMetric.HOLDS, call.deployment, outcome).inc()
            raise
        finally:
            call.held_seconds = time.monotonic() - call.held_since
        call.reserved_bytes = len(call.body)
        self._body_bytes.take(call.sender, call.reserved_bytes)

    def _reserve_bytes(self, call: _Call, size: int) -> None:
        is_small = call.reserved_bytes + size <= _SMALL_BODY_BYTES
        if not is_small and not self._body_bytes.admits(call.sender, size, _BODY_BYTES):
            raise HttpError(
                429, "Too many large requests are in flight. Try again shortly.", code="queue_full"
            )
        self._body_bytes.take(call.sender, size)
        call.reserved_bytes += size

    def _release_bytes(self, call: _Call) -> None:
        self._body_bytes.release(call.sender, call.reserved_bytes)
        call.reserved_bytes = 0

    def _names_for(self, client: Client) -> list[str]:
        return [name for name, model in self.models.by_name.items() if client.may_use(model.backend)]

    def _find(self, client: Client, name: str | None) -> Model:
        """A model that the key may not use is refused in the same words as one that does not exist."""
        model = self.models.by_name.get(name or "")
        if model is not None and client.may_use(model.backend):
            return model
        names = self._names_for(client)
        offer = f"This key may use: {', '.join(names[:_MAX_NAMES_IN_ERROR]) or 'none'}."
        if len(names) > _MAX_NAMES_IN_ERROR:
            offer += f" {_MODELS_PATH} lists all {len(names)}."
        if not name:
            raise HttpError(400, f"The request names no model. {offer}", param="model")
        raise HttpError(
            404, f"There is no model {name[:200]!r}. {offer}", param="model", code="model_not_found"
        )

    def _describe(self, client: Client, name: str) -> dict[str, Any]:
        """Returns one model's card, or with no name the list, with the fields of both vendors."""
        if name:
            return self._card(name, self._find(client, name).backend)
        cards = [self._card(name, self.models.by_name[name].backend) for name in self._names_for(client)]
        return {"object": "list", "data": cards, "has_more": False}

    def _card(self, name: str, backend: Backend) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "hostler",
            "max_model_len": backend.max_model_len,
            "type": "model",
            "display_name": name,
            "lifecycle": "active",
            "max_input_tokens": backend.max_model_len,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
        }


def _lacks_usage(path: str, fields: Fields) -> bool:
    """Whether the answer, as the client asked for it, would not say how many tokens it took."""
    is_asked = fields.stream_options is not None and fields.stream_options.include_usage
    return path in _CHOICES_PATHS and bool(fields.stream) and not is_asked


def _added_fields(path: str, fields: Fields, client: Client, backend: Backend) -> dict[str, Any]:
    added: dict[str, Any] = {}
    # A model with `auth` gets a salt too, since it may be opened a minute before the config says so.
    if path in _GENERATING_PATHS and not backend.share_prefix_cache:
        added["cache_salt"] = client.cache_salt(fields.cache_salt or "")
    if _lacks_usage(path, fields):
        is_continuous = fields.stream_options is not None and fields.stream_options.continuous_usage_stats
        added["stream_options"] = {"include_usage": True, "continuous_usage_stats": bool(is_continuous)}
    return added


def _with_fields(body: bytearray, summary: Summary, fields: dict[str, Any]) -> list[bytes | memoryview]:
    """Appends fields with no copy of the body. Of a key that comes twice, both engines take the last."""
    if not fields:
        return [memoryview(body)]
    return [memoryview(body)[: summary.end], b"," + msgspec.json.encode(fields)[1:]]


def _log_request(call: _Call, cause: str | None, seconds: float) -> None:
    record = {
        "id": call.reply.id,
        "key": call.key_name,
        "deployment": call.deployment,
        "status": call.reply.status,
        "cause": cause,
        "prompt_tokens": call.usage.prompt,
        "cached_tokens": call.usage.cached,
        "output_tokens": call.usage.output,
        "estimated": call.usage.is_estimate,
        "held_ms": round(call.held_seconds * 1000),
        "total_ms": round(seconds * 1000),
    }
    _log.info("A request ended", extra={"fields": record})
