# SPDX-License-Identifier: Apache-2.0
"""The signals that stop an engine, or a command that runs one."""

import asyncio
import signal
from collections.abc import Callable, Iterable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def handle_signals(numbers: Iterable[signal.Signals], handler: Callable[[signal.Signals], object]) -> None:
    """Leaves SIGHUP ignored under nohup. A script's `&` ignores SIGINT, which must still stop the command."""
    for number in numbers:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, handler, number)
