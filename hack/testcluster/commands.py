# SPDX-License-Identifier: Apache-2.0
"""Running programs and waiting for their effects."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable

from hack.testcluster import layout


class ClusterError(Exception):
    """Shown without a traceback."""


def run(*command: object, stdin: str | None = None, show: bool = False) -> str:
    """Returns what the command printed, unless `show` lets it through to the terminal."""
    words = [str(word) for word in command]
    environment = os.environ | layout.client_environment()
    done = subprocess.run(words, input=stdin, text=True, capture_output=not show, env=environment)
    if done.returncode:
        raise ClusterError(f"`{shlex.join(words)}` failed. {done.stderr or ''}".strip())
    return done.stdout or ""


def succeeds(*command: object) -> bool:
    try:
        run(*command)
    except (ClusterError, FileNotFoundError):
        return False
    return True


def wait_until(what: str, holds: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise ClusterError(f"Gave up waiting until {what}. The logs are in {layout.LOGS}.")
        time.sleep(0.3)
