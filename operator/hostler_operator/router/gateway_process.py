# SPDX-License-Identifier: Apache-2.0
"""Runs a gateway: follows its mounted files, and serves the admin port beside the API's."""

import asyncio
import contextlib
import gc
import hmac
import logging
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from pydantic import ValidationError

from hostler_api.errors import HostlerError
from hostler_api.gateway_config import ACTIVITY_PATH, ACTIVITY_WAIT_SECONDS, METRICS_PATH, GatewayConfig
from hostler_api.metrics import GatewayMetric
from hostler_api.reasons import Reason
from hostler_operator.parsing.limits import read_bytes
from hostler_operator.parsing.validation_errors import explain
from hostler_operator.router.gateway import Gateway
from hostler_operator.router.proxy import allow_open_files, listen

RELOAD_SECONDS = 0.5
_MISSING_TOKEN = (
    "The path must begin with the gateway's token, as the pod's annotation hostler.dev/metrics-path does.\n"
)
_log = logging.getLogger(__name__)


class ConfigFiles:
    """The config and the keys' files. A config that turns bad leaves the last good one in force."""

    def __init__(self, path: Path, gateway: Gateway) -> None:
        self._path = path
        self._gateway = gateway
        self._text = read_bytes(path)
        self._config = self._parse(self._text)
        self._applied: tuple[GatewayConfig, dict[str, bytes]] | None = None
        self._fault: str | None = None
        self._apply()

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            try:
                if (text := read_bytes(self._path)) != self._text:
                    self._config = self._parse(text)
                    self._text = text
                self._fault = None
            except HostlerError as error:
                if error.message != self._fault:
                    _log.error("%s The earlier config stays in force.", error.message)
                self._fault = error.message
            self._apply()  # A revoked key dies even under a bad config.

    def _parse(self, text: bytes) -> GatewayConfig:
        try:
            return GatewayConfig.model_validate_json(text)
        except ValidationError as error:
            message = f"{self._path} is not valid: {'; '.join(explain(error))}."
            raise HostlerError(Reason.INVALID_CONFIG, message) from None

    def _apply(self) -> None:
        self._gateway.instruments.of(GatewayMetric.CONFIG_VALID).set(self._fault is None)
        key_files = {entry.keys_file: _read_keys(entry.keys_file) for entry in self._config.keys or ()}
        if (self._config, key_files) != self._applied:
            self._applied = self._config, key_files
            self._gateway.configure(self._config, key_files)
            _log.info("Serving %d deployments to %d named keys", len(self._config.backends), len(key_files))


def _read_keys(path: str) -> bytes:
    try:
        return read_bytes(Path(path))
    except HostlerError:
        return b""


async def _answer_admin(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    token, slash, rest = request.path.removeprefix("/").partition("/")
    wanted = gateway.admin_token
    if not (wanted and hmac.compare_digest(token.encode(errors="replace"), wanted.encode())):
        raise web.HTTPUnauthorized(text=_MISSING_TOKEN)
    if slash + rest == ACTIVITY_PATH:
        activity = await gateway.models.activity(request.query.get("after"), ACTIVITY_WAIT_SECONDS)
        return web.json_response(text=activity.model_dump_json())
    if slash + rest == METRICS_PATH:
        body = await gateway.instruments.exposition()
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
    raise web.HTTPNotFound


@contextlib.asynccontextmanager
async def running(config: Path, host: str | None, port: int, admin_port: int) -> AsyncIterator[Gateway]:
    gateway = Gateway()
    follower = asyncio.create_task(ConfigFiles(config, gateway).follow())
    try:
        async with (
            contextlib.aclosing(gateway),
            listen(partial(_answer_admin, gateway), host, admin_port, "--admin-port"),
            listen(gateway.handle, host, port),
        ):
            yield gateway
    finally:
        follower.cancel()


async def serve(config: Path, host: str | None, port: int, admin_port: int) -> None:
    """Runs a gateway until SIGTERM, and then drains it."""
    allow_open_files()
    async with running(config, host, port, admin_port) as gateway:
        gc.freeze()  # A full collection stalls every stream, and need not walk what was imported.
        await gateway.drain_at_signal()
