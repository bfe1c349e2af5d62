# SPDX-License-Identifier: Apache-2.0
"""Renders chat templates in a subprocess, with limits on time and memory.

Jinja's sandbox keeps a template from Python's internals, but not from looping or allocating without end.
"""

import contextlib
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

from hostler_api.garbage import lasting_imports
from hostler_engine.server import limits
from hostler_engine.server.errors import ApiError
from hostler_engine.server.lanes import in_small_lane
from hostler_engine.subprocesses import environment_without_key, module_command

logger = logging.getLogger(__name__)

HARMONY_SOURCE = "harmony"  # In place of a template, this has Harmony's library render.

_MAX_ERROR_LENGTH = 2000


class RenderRequest(Struct):
    arguments: dict[str, Any]
    """The named arguments of transformers' `render_jinja_template`."""
    variables: dict[str, Any]
    max_cpu_seconds: float


class RenderResult(Struct):
    text: str = ""
    error: str | None = None
    reserved_variable: str | None = None
    """A variable that the request set and may not set."""


class _RendererProcess:
    """The subprocess. It takes one request at a time, over a socket that no stray `print` can reach."""

    def __init__(self) -> None:
        parent_end, child_end = socket.socketpair()
        with parent_end, child_end:
            self.process = subprocess.Popen(
                module_command(__name__),
                stdin=child_end.fileno(),
                env=environment_without_key(),
                process_group=0,
            )
            self._connection = parent_end.makefile("rwb")

    def render(self, request: RenderRequest) -> RenderResult:
        self._connection.writelines([json.encode(request), b"\n"])
        self._connection.flush()
        return json.decode(self._connection.readline(), type=RenderResult)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self._connection.close()


# There is a process for small requests (True), and one for the others.
_locks = {True: threading.RLock(), False: threading.RLock()}
_renderers: dict[bool, _RendererProcess] = {}


def start_renderer() -> _RendererProcess:
    """Starts this lane's subprocess unless it runs, and does not wait the second that its imports take."""
    lane = in_small_lane()
    with _locks[lane]:
        if lane in _renderers and _renderers[lane].process.poll() is not None:
            _renderers.pop(lane).close()
        if lane not in _renderers:
            _renderers[lane] = _RendererProcess()
        return _renderers[lane]


def render_in_subprocess(arguments: dict[str, Any], variables: dict[str, Any]) -> RenderResult:
    """Blocks until the template is rendered. Raises 503 if the process died of anything but its limit."""
    request = RenderRequest(arguments, variables, limits.TEMPLATE_SECONDS)
    with _locks[in_small_lane()]:
        renderer = start_renderer()
        start_time = time.monotonic()
        try:
            return renderer.render(request)
        except (OSError, DecodeError):
            elapsed = time.monotonic() - start_time
            renderer.close()  # No later request may read this one's result.
    # The supervisor reaps every child, so the exit status cannot tell a timeout from a crash.
    if elapsed >= request.max_cpu_seconds:
        start_renderer()
        error = f"it did not end within {request.max_cpu_seconds:g} s. Send fewer messages."
        return RenderResult(error=error)
    # To start it here would leave a process behind, if the supervisor killed it on its way out.
    logger.warning("The process that renders chat templates died. The next request starts it again")
    raise ApiError(503, "The chat template's process died. Send the request again.", code="engine_failed")


def _main() -> None:
    """Serves requests until the server closes the socket or dies."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with lasting_imports():
        from transformers.utils.chat_template_utils import render_jinja_template

    reserved = {"messages", *inspect.signature(render_jinja_template).parameters} - {"documents"}

    def render(request: RenderRequest) -> RenderResult:
        if clashes := reserved & request.variables.keys():
            return RenderResult(reserved_variable=min(clashes))
        is_harmony = request.arguments["chat_template"] == HARMONY_SOURCE
        if is_harmony:  # It builds a vocabulary, which no other model needs.
            signal.setitimer(signal.ITIMER_PROF, 0)
            from hostler_engine.server.chat_formats.harmony_prompt import render_harmony
        signal.setitimer(signal.ITIMER_PROF, request.max_cpu_seconds)  # Its signal ends the process.
        if is_harmony:
            text = render_harmony(request.arguments, request.variables)
        else:
            text = render_jinja_template(**request.arguments, **request.variables)[0][0]
        # What is cut off would be refused anyway, as too long a prompt.
        return RenderResult(text[: limits.MAX_PROMPT_BYTES + 1])

    max_memory = psutil.Process().memory_info().vms + limits.TEMPLATE_MEMORY_BYTES
    with contextlib.suppress(ValueError):  # A lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_AS, (max_memory, max_memory))
    connection = socket.socket(fileno=sys.stdin.fileno()).makefile("rwb")
    for line in connection:
        try:
            reply = json.encode(render(json.decode(line, type=RenderRequest)))
        except MemoryError:
            message = f"it needs over {limits.TEMPLATE_MEMORY_BYTES // 2**30} GiB."
            reply = json.encode(RenderResult(error=message))
        except Exception as error:  # A template is a program, and may raise anything.
            message = str(error)[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
            reply = json.encode(RenderResult(error=message))
        connection.writelines([reply, b"\n"])
        connection.flush()


if __name__ == "__main__":
    _main()
