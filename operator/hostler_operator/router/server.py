# SPDX-License-Identifier: Apache-2.0
"""A router's life: listen, follow the replicas, and drain at SIGTERM."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.router.pool import Pool
from hostler_operator.router.proxy import MOST_BODY_BYTES, Proxy

_DRAIN_DELAY_SECONDS = 5  # For kube-proxy and gateways to learn of this pod's end.


@asynccontextmanager
async def listen(proxy: Proxy, host: str | None, port: int) -> AsyncIterator[None]:
    app = web.Application(client_max_size=MOST_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", proxy.handle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, auto_decompress=False)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            message = f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
            raise HostlerError(Reason.INVALID_CONFIG, message) from None
        yield
    finally:
        await runner.cleanup()
        await proxy.close()


async def serve(replicas: str, fallback: str, port: int) -> None:
    pool, stop = Pool(), asyncio.Event()
    proxy = Proxy(pool, f"{fallback}:{port}")
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    following = asyncio.create_task(pool.follow(replicas, port))
    async with listen(proxy, None, port):
        await stop.wait()
        proxy.is_draining = True
        await asyncio.sleep(_DRAIN_DELAY_SECONDS)
        while proxy.requests:  # The pod's grace period bounds this.
            await asyncio.sleep(0.1)
    following.cancel()
