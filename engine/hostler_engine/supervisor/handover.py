# SPDX-License-Identifier: Apache-2.0
"""Takes listening sockets from a parent, which so decides when the public may come in."""

import asyncio
import logging
import signal
import socket

from starlette.types import ASGIApp

from hostler_engine.supervisor.listener import Listener

logger = logging.getLogger(__name__)


class Handover:
    """Stands in for a `Listener`. When the parent goes away, the engine drains."""

    def __init__(self, app: ASGIApp, descriptor: int) -> None:
        self._app = app
        self._parent = socket.socket(fileno=descriptor)
        self._parent.set_inheritable(False)
        self._listeners: dict[Listener, asyncio.Task[None]] = {}
        self._stopped = asyncio.Event()

    async def serve(self) -> None:
        asyncio.get_running_loop().add_reader(self._parent, self._receive)
        await self._stopped.wait()
        await asyncio.gather(*self._listeners.values())

    def stop(self) -> None:
        asyncio.get_running_loop().remove_reader(self._parent)
        for listener in self._listeners:
            listener.stop()
        self._stopped.set()

    def _receive(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._parent, 1, 1)
        if not message:
            logger.warning("The parent process has gone")
            asyncio.get_running_loop().remove_reader(self._parent)
            signal.raise_signal(signal.SIGINT)
        for descriptor in descriptors:
            listener, received = Listener(self._app), socket.socket(fileno=descriptor)
            received.set_inheritable(False)
            self._listeners[listener] = asyncio.create_task(listener.serve([received]))
