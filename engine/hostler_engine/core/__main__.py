# SPDX-License-Identifier: Apache-2.0
"""`python -m hostler_engine.core`, as the supervisor runs it."""

import argparse
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from hostler_api.engine_config import EngineConfig
from hostler_engine.core.channel import Channel
from hostler_engine.core.ending import Ending
from hostler_engine.logs import configure_logging

_EXIT_SECONDS = 8  # for the step in progress and the last writes to disk, once the socket has closed


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m hostler_engine.core", description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="an engine config, as JSON")
    parser.add_argument("--model-dir", type=Path, required=True)
    parser.add_argument("--fd", type=int, required=True, help="the socket to the server")
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--leader", help="the host of node 0")
    parser.add_argument("--host", default="", help="where node 0 listens for the others")
    arguments = parser.parse_args(words)
    configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor drains first, then closes the socket
    channel = Channel(socket.socket(fileno=arguments.fd))
    serving, ending = threading.Event(), Ending(channel)
    threading.Thread(target=_exit_when_closed, args=(channel, serving), daemon=True).start()

    def serve() -> None:
        # Imported here, since torch may fail to import, which is reported too.
        from hostler_engine.core.serving import Core

        config = EngineConfig.model_validate_json(arguments.config.read_bytes())
        core = Core(config, arguments.model_dir, channel, serving)
        core.run(ending, arguments.node, arguments.leader, arguments.host)

    ending.run(serve)


def _exit_when_closed(channel: Channel, serving: threading.Event) -> None:
    """The loop notices a closed socket by itself, but not while it loads or hangs."""
    channel.wait_closed()
    if serving.is_set():
        time.sleep(_EXIT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main()
