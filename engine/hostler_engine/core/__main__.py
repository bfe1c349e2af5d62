# SPDX-License-Identifier: Apache-2.0
"""`python -m hostler_engine.core`, as the supervisor runs it."""

import argparse
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.core.channel import Channel
from hostler_engine.core.grammar import GrammarCompiler
from hostler_engine.core.service import Service
from hostler_engine.logs import configure_logging
from hostler_engine.protocol.messages import Failed, Ready

log = logging.getLogger("hostler_engine.core")

_EXIT_SECONDS = 8  # for the step in progress and the last writes to disk, once the socket has closed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hostler_engine.core", description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="an engine config, as JSON")
    parser.add_argument("--model-dir", type=Path, required=True)
    parser.add_argument("--fd", type=int, required=True, help="the socket to the server")
    arguments = parser.parse_args()
    configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor drains first, then closes the socket
    channel = Channel(socket.socket(fileno=arguments.fd))
    serving = threading.Event()
    threading.Thread(target=_exit_when_closed, args=(channel, serving), daemon=True).start()
    try:
        config = EngineConfig.model_validate_json(arguments.config.read_bytes())
        serve(config, arguments.model_dir, channel, serving)
    except HostlerError as error:
        failure = Failed(error.reason, error.message)
    except Exception as error:
        log.exception("The engine crashed")
        failure = Failed(Reason.ENGINE_CRASHED, f"{type(error).__name__}: {error}")
    else:
        os._exit(0)  # an orderly exit would wait for threads and for the device, either of which may be stuck
    with contextlib.suppress(ConnectionError):
        channel.send(failure)
    os._exit(1)


def serve(config: EngineConfig, model_dir: Path, channel: Channel, serving: threading.Event) -> None:
    """Starts the engine and runs it until the channel closes."""
    # Imported here, since torch may fail to import, which is reported too.
    from hostler_engine.runner.hardware import usable_host_memory
    from hostler_engine.runner.startup import start_runner

    if (dram := config.kv_cache.dram_bytes) >= (usable := usable_host_memory()):
        raise HostlerError(  # else the kernel would kill the process, minutes later and with no word
            Reason.INSUFFICIENT_MEMORY,
            f"The DRAM tier needs {dram / 2**30:.2f} GiB, but the engine may use {usable / 2**30:.2f} GiB of"
            " host memory in all. Lower kvCache.dram.size, or add memory.",
        )
    runner = start_runner(config, model_dir)
    grammars = GrammarCompiler(model_dir, runner.report.capacity.vocab_size, channel.wake)
    tiers = None
    if dram:
        from hostler_engine.cache.tiers.tiers import Tiers  # lmcache takes a second to import

        settings = config.kv_cache.model_copy(update={"block_size": runner.report.capacity.block_size})
        tiers = Tiers(settings, runner.pages, runner.cache_abi, channel.wake)
    grammars.wait_ready()
    gc.freeze()  # a full collection would otherwise walk all of torch between two steps
    sys.setswitchinterval(0.0005)  # the loop waits this long for a worker thread; the default is a whole step
    serving.set()
    with contextlib.suppress(ConnectionError):
        channel.send(Ready(runner.report.model_dump(mode="json")))
        Service(channel, runner, grammars, tiers).run()
    if tiers is not None:
        tiers.close()


def _exit_when_closed(channel: Channel, serving: threading.Event) -> None:
    """The loop notices a closed socket by itself, but not while it loads or hangs."""
    channel.wait_closed()
    if serving.is_set():
        time.sleep(_EXIT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main()
