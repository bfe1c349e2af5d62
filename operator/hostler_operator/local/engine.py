# SPDX-License-Identifier: Apache-2.0
"""The engine as a child process. It binds nothing, and serves on the sockets that it is handed."""

import asyncio
import importlib.util
import os
import signal
import socket
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Self

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason

_BACKLOG = 2048
_KEPT_CHUNKS = 4096


def reserve(host: str, port: int) -> socket.socket:
    """Binds, so that a bad address fails at once, and refuses connections until it is handed over."""
    dual = not host and socket.has_dualstack_ipv6()
    reserved = socket.socket(socket.AF_INET6 if dual or ":" in host else socket.AF_INET)
    try:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        if dual:
            reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reserved.bind((host, port))
    except OSError as error:
        reserved.close()
        raise _cannot_listen(host, port, error) from None
    return reserved


class LocalEngine:
    """It drains and exits by itself if this process dies."""

    def __init__(self, process: asyncio.subprocess.Process, channel: socket.socket) -> None:
        self._process = process
        self._channel = channel
        self._log: deque[bytes] = deque(maxlen=_KEPT_CHUNKS)
        self.exit = asyncio.create_task(self._relay_log())

    @classmethod
    async def start(cls, config: Path, environment: dict[str, str]) -> Self:
        if importlib.util.find_spec("torch") is None:
            message = "The engine is not installed. Install Hostler with its `engine` extra."
            raise HostlerError(Reason.INVALID_CONFIG, message)
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "hostler_engine", "serve", "--config", str(config)]
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *command,
                f"--sockets-fd={theirs.fileno()}",
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # else Ctrl-C would reach it twice, and the second cuts streams
            )
        return cls(process, ours)

    def hand_over(self, reserved: socket.socket) -> str:
        """Opens the port, and returns its URL."""
        host, port = reserved.getsockname()[:2]
        with reserved:
            try:
                reserved.listen(_BACKLOG)
            except OSError as error:  # another process began to listen in the meantime
                raise _cannot_listen(host, port, error) from None
            with suppress(ConnectionError):  # `exit` tells of an engine that has ended
                socket.send_fds(self._channel, [b"s"], [reserved.fileno()])
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def send(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def read_log(self) -> str:
        return b"".join(self._log).decode(errors="replace")

    async def _relay_log(self) -> int:
        """Returns the exit status, as a shell would give it."""
        assert self._process.stderr is not None
        while chunk := await self._process.stderr.read(2**14):
            self._log.append(chunk)
            with suppress(OSError):  # a closed terminal is no reason to stop serving
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
        status = await self._process.wait()
        return status if status >= 0 else 128 - status


def _cannot_listen(host: str, port: int, error: OSError) -> HostlerError:
    message = f"Cannot listen on {host or '*'}:{port}: {error.strerror}. Choose another --host or --port."
    return HostlerError(Reason.INVALID_CONFIG, message)
