# SPDX-License-Identifier: Apache-2.0
"""A command in the background of a script, or under nohup, inherits signals that are ignored."""

import subprocess
import sys

PROGRAM = """
import asyncio, signal
from hostler_api.signals import STOP_SIGNALS, handle_signals

async def main():
    heard = asyncio.Queue()
    handle_signals(STOP_SIGNALS, heard.put_nowait)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(number)
    print((await heard.get()).name)

asyncio.run(main())
"""


def test_an_ignored_hangup_stays_ignored_but_an_interrupt_is_heard():
    command = ["sh", "-c", 'trap "" HUP INT; exec "$@"', "sh", sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True) == "SIGINT\n"
