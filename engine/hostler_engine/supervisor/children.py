# SPDX-License-Identifier: Apache-2.0
"""What PID 1 owes its descendants: every process that ends is reaped, orphans too."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Child:
    """The leader of its own process group."""

    pid: int
    exit_code: asyncio.Future[int]  # minus the signal's number, if one ended it

    def send(self, number: int) -> None:
        if not self.exit_code.done():
            os.kill(self.pid, number)

    def signal_group(self, number: int) -> bool:
        """Returns whether any process of the group is left."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


class Children:
    """It reaps every child, so code that starts one elsewhere cannot count on its exit status."""

    def __init__(self) -> None:
        self._exit_codes: dict[int, asyncio.Future[int]] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        if sys.platform == "linux":  # adopt orphans even when we are not PID 1
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def spawn(self, command: Sequence[str], environment: Mapping[str, str], keep_fd: int) -> Child:
        """In its own group, the child gets no Ctrl-C from the terminal and can be killed with its ranks."""
        os.set_inheritable(keep_fd, True)
        pid = os.posix_spawn(command[0], list(command), environment, setpgroup=0)
        self._exit_codes[pid] = asyncio.get_running_loop().create_future()
        return Child(pid, self._exit_codes[pid])

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (exit_code := self._exit_codes.pop(ended[0], None)) is not None:
                    exit_code.set_result(os.waitstatus_to_exitcode(ended[1]))
