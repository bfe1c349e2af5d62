# SPDX-License-Identifier: Apache-2.0
"""Tells the kernel's kills for memory from any other SIGKILL."""

import contextlib
import re
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def oom_kills() -> int:
    """In this container so far; 0 where the kernel does not say."""
    for file in ("memory.events", "memory/memory.oom_control"):  # cgroup v2, then v1
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", (CGROUP / file).read_text(), re.MULTILINE):
                return int(count[1])
    return 0
