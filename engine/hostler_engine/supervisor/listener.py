# SPDX-License-Identifier: Apache-2.0
"""Runs the HTTP server inside the supervisor's event loop."""

import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 620  # above the idle timeouts of load balancers, so that they close first
_BACKLOG = 2048


class _Connection(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
    def connection_lost(self, exc: Exception | None) -> None:
        # After a reset uvicorn leaves the keep-alive timer set, which would hold the connection for minutes.
        super().connection_lost(None)


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    def stop(self) -> None:
        self.should_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the supervisor's


def bind(host: str, port: int) -> socket.socket:
    """An empty host means every address, of IPv4 and IPv6 both where the machine has both."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual)
    except OSError as error:
        message = f"Cannot listen on {host or '*'}:{port}: {error.strerror}. Choose another host or port."
        raise HostlerError(Reason.INVALID_CONFIG, message) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    logger.info("Listening on %s port %d", host or "every address,", listener.getsockname()[1])
    return listener
