# SPDX-License-Identifier: Apache-2.0
"""Renders chat templates in a process of their own.

Jinja's sandbox keeps a template from Python's insides, but not from looping or allocating without end.
"""

import contextlib
import functools
import inspect
import logging
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import psutil
from msgspec import DecodeError, Struct, json

from hostler_engine.server import limits
from hostler_engine.server.errors import ApiError
from hostler_engine.server.keys import environment_without_key

logger = logging.getLogger(__name__)


class Order(Struct):
    arguments: dict[str, Any]  # of `render_jinja_template`
    variables: dict[str, Any]
    seconds: float


class Result(Struct):
    text: str = ""
    fault: str | None = None
    reserved: str | None = None  # a variable that may not be set


class _Renderer:
    """One order at a time, over a socket that no stray `print` can reach."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                env=environment_without_key(),
                process_group=0,
            )
            self._link = ours.makefile("rwb")

    def ask(self, order: Order) -> Result:
        self._link.writelines([json.encode(order), b"\n"])
        self._link.flush()
        return json.decode(self._link.readline(), type=Result)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self._link.close()


_turn = threading.RLock()
_renderer = functools.cache(_Renderer)


def start_renderer() -> _Renderer:
    """Returns at once. Its imports take a second, which no request should wait for."""
    with _turn:
        if _renderer().process.poll() is not None:
            _renderer().end()
            _renderer.cache_clear()
        return _renderer()


def stop_renderer() -> None:
    """It would end by itself, but only once its imports have."""
    if _renderer.cache_info().currsize:
        _renderer().process.kill()
        _renderer().process.wait()


def render_apart(arguments: dict[str, Any], variables: dict[str, Any]) -> Result:
    """Blocks. Raises 503 where the process died of anything but its time limit."""
    order = Order(arguments, variables, limits.TEMPLATE_SECONDS)
    with _turn:
        renderer, began = start_renderer(), time.monotonic()
        try:
            return renderer.ask(order)
        except (OSError, DecodeError):
            took = time.monotonic() - began
            renderer.end()  # so that no later request can read this one's answer
            start_renderer()
    # The supervisor reaps every child, so the exit status cannot tell the two apart.
    if took >= order.seconds:
        return Result(fault=f"it did not end within {order.seconds:g} s. Send fewer messages.")
    logger.warning("The process that renders chat templates died, and was started again")
    raise ApiError(503, "The chat template's process died. Send the request again.", code="engine_failed")


def _serve() -> None:
    """Until the server closes the socket, which its death does too."""
    from transformers.utils.chat_template_utils import render_jinja_template

    reserved = {"messages", *inspect.signature(render_jinja_template).parameters} - {"documents"}

    def render(order: Order) -> Result:
        if taken := reserved & order.variables.keys():
            return Result(reserved=min(taken))
        signal.setitimer(signal.ITIMER_PROF, order.seconds)  # of CPU time; its signal ends the process
        text = render_jinja_template(**order.arguments, **order.variables)[0][0]
        # What is cut off would be refused anyway, as too long a prompt.
        return Result(text[: limits.MAX_PROMPT_BYTES + 1])

    cap = psutil.Process().memory_info().vms + limits.TEMPLATE_MEMORY_BYTES
    with contextlib.suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    link = socket.socket(fileno=sys.stdin.fileno()).makefile("rwb")
    for line in link:
        try:
            answer = json.encode(render(json.decode(line, type=Order)))
        except MemoryError:
            answer = json.encode(Result(fault=f"it needs over {limits.TEMPLATE_MEMORY_BYTES // 2**30} GiB."))
        except Exception as error:  # a template is a program, and may raise anything
            answer = json.encode(Result(fault=str(error)[:2000].encode(errors="replace").decode()))
        link.writelines([answer, b"\n"])
        link.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _serve()
