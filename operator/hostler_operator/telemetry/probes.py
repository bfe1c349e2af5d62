# SPDX-License-Identifier: Apache-2.0
"""The operator's probes. They are answered on its own loop, so a stuck loop fails them."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason


@asynccontextmanager
async def serve_probes(port: int, role: Callable[[], str | None]) -> AsyncIterator[None]:
    """`role` is None while the operator could not take over."""

    async def alive(_: web.Request) -> web.Response:
        return web.json_response({"role": role()})

    async def ready(_: web.Request) -> web.Response:
        return web.json_response({"role": role()}, status=200 if role() else 503)

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, port=port).start()
        except OSError as error:
            message = f"Cannot answer probes on port {port}: {error.strerror}. Choose another --health-port."
            raise HostlerError(Reason.INVALID_CONFIG, message) from None
        yield
    finally:
        await runner.cleanup()
