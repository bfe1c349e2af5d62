# SPDX-License-Identifier: Apache-2.0
"""Renders chat templates in processes of their own.

Jinja's sandbox keeps a template from Python's insides, but not from looping or allocating without end.
"""

import contextlib
import inspect
import queue
import resource
import signal
import subprocess
import sys
from typing import Any

import psutil
from msgspec import Struct, json

from hostler_engine.server import limits


class Order(Struct):
    arguments: dict[str, Any]  # of `render_jinja_template`
    variables: dict[str, Any]
    seconds: float


class Result(Struct):
    text: str = ""
    fault: str | None = None
    reserved: str | None = None  # a variable that may not be set


_Process = subprocess.Popen[bytes]
_idle: queue.LifoQueue[_Process | None] = queue.LifoQueue()  # None is one that has not been needed yet
for _ in range(limits.TEMPLATES_AT_ONCE):
    _idle.put(None)


def render_apart(arguments: dict[str, Any], variables: dict[str, Any]) -> Result:
    """Blocks. A process that has died is replaced by the next call."""
    order = json.encode(Order(arguments, variables, limits.TEMPLATE_SECONDS))
    process, line = _idle.get(), b""
    try:
        if process is None or process.poll() is not None:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.writelines([order, b"\n"])
            process.stdin.flush()
            line = process.stdout.readline()
        if line.endswith(b"\n"):
            return json.decode(line, type=Result)
        process.communicate()
        process = None
        return Result(fault=f"it did not end within {limits.TEMPLATE_SECONDS:g} s. Send fewer messages.")
    finally:
        _idle.put(process)


def _serve() -> None:
    """Until the server closes the pipe, which its death does too."""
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
    for line in sys.stdin.buffer:
        try:
            answer = json.encode(render(json.decode(line, type=Order)))
        except MemoryError:
            answer = json.encode(Result(fault=f"it needs over {limits.TEMPLATE_MEMORY_BYTES // 2**30} GiB."))
        except Exception as error:  # a template is a program, and may raise anything
            answer = json.encode(Result(fault=str(error)[:2000].encode(errors="replace").decode()))
        sys.stdout.buffer.writelines([answer, b"\n"])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _serve()
