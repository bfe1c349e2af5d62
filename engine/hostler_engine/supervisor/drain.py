# SPDX-License-Identifier: Apache-2.0
"""The way out: go unready, accept a little longer, finish what is in flight."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from hostler_api.durations import seconds
from hostler_engine.server.service import Service

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


async def drain(service: Service) -> None:
    """Waits for a stop signal, and returns when the process may exit. A second signal ends the wait."""
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    first = await signals.get()
    started = time.monotonic()
    logger.info("%s: draining %d requests", first.name, service.requests)

    async def wait_while(condition: Callable[[], bool]) -> None:
        while condition() and signals.empty() and time.monotonic() - started < service.config.drain_seconds:
            await asyncio.sleep(_POLL_SECONDS)

    service.draining = True
    if service.leads and service.config.parallelism.nodes > 1:
        service.engine.announce_drain()
    if first == signal.SIGTERM:  # routers take a moment to learn that a pod is going
        delay = seconds(service.config.server.drain_delay)
        await wait_while(lambda: service.engine.ready and time.monotonic() - started < delay)
    service.accepting = False
    # A replica's pods are stopped together, and the leader's last requests need every one of them.
    await wait_while(lambda: service.requests > 0 or service.engine.leader_drains)
    if service.requests:
        logger.warning("Ending %d unfinished requests", service.requests)
