# SPDX-License-Identifier: Apache-2.0
"""`python -m hostler_engine.core`, as the supervisor runs it."""

import argparse
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hostler_api.engine_config import EngineConfig
from hostler_api.garbage import lasting_imports
from hostler_engine.core.channel import Channel
from hostler_engine.core.engine_core import CoreContext
from hostler_engine.core.exit_handler import ExitHandler
from hostler_engine.logs import configure_logging

_EXIT_SECONDS = 8  # for the step in progress and the last writes to disk, once the socket has closed


def _launch_workers(context: CoreContext) -> None:
    # Imported here, so that a failure to import torch is reported like any other.
    with lasting_imports():
        from hostler_engine.core.launch import launch

    launch(context)


def main(argv: Sequence[str] | None = None, launch: Callable[[CoreContext], None] = _launch_workers) -> None:
    """Runs the core process. `launch` makes an executor and passes it to `engine_core.serve`."""
    parser = argparse.ArgumentParser(prog="python -m hostler_engine.core", description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="an engine config, as JSON")
    parser.add_argument("--model-dir", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, help="the tokenizer as the server loaded it, as JSON")
    parser.add_argument("--fd", type=int, required=True, help="the socket to the server")
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--leader", help="the host of node 0")
    parser.add_argument("--host", default="", help="where node 0 listens for the others")
    arguments = parser.parse_args(argv)
    configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor drains first, then closes the socket

    channel = Channel(socket.socket(fileno=arguments.fd))
    exit_handler = ExitHandler(channel)
    is_serving = threading.Event()
    threading.Thread(target=_exit_when_closed, args=(channel, is_serving), daemon=True).start()

    def run() -> None:
        context = CoreContext(
            config=EngineConfig.model_validate_json(arguments.config.read_bytes()),
            model_dir=arguments.model_dir,
            tokenizer_file=arguments.tokenizer,
            channel=channel,
            exit_handler=exit_handler,
            is_serving=is_serving,
            node=arguments.node,
            leader_host=arguments.leader,
            listen_host=arguments.host,
        )
        launch(context)

    exit_handler.run(run)


def _exit_when_closed(channel: Channel, is_serving: threading.Event) -> None:
    """The step loop notices a closed socket by itself, but not while the model loads or a step hangs."""
    channel.wait_closed()
    if is_serving.is_set():
        time.sleep(_EXIT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main()
