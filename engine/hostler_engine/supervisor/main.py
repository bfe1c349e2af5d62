# SPDX-License-Identifier: Apache-2.0
"""What `hostler-engine serve` does: listen, fetch the model, keep a core alive, and drain at a signal."""

import asyncio
import fcntl
import gc
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hostler_api.durations import seconds
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.signals import STOP_SIGNALS, handle_signals
from hostler_engine.driver import check_driver
from hostler_engine.server.app import create_app
from hostler_engine.server.chat_formats import renderer
from hostler_engine.server.engine_client import Phase
from hostler_engine.server.errors import ApiError
from hostler_engine.server.model import ServedModel
from hostler_engine.server.state import ServerState
from hostler_engine.subprocesses import module_command
from hostler_engine.supervisor.fetch import fetch_model
from hostler_engine.supervisor.garbage import space_full_collections
from hostler_engine.supervisor.listener import InheritedListener, Listener, bind
from hostler_engine.supervisor.reaper import kill_children
from hostler_engine.supervisor.supervisor import Supervisor
from hostler_engine.tokenizer_loader import load_tokenizer_in_subprocess

logger = logging.getLogger(__name__)

CORE_COMMAND = module_command("hostler_engine.core")
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT)
_DRAIN_POLL_SECONDS = 0.05
_TRACE_FLUSH_SECONDS = 2


async def run(
    config: EngineConfig,
    config_file: Path,
    *,
    host: str,
    port: int,
    sockets_fd: int | None = None,
    node: int = 0,
    leader: str | None = None,
) -> None:
    """Serves until a drain has ended. Raises `HostlerError` when the model cannot be served."""
    core_command = [*CORE_COMMAND, "--config", str(config_file), *_node_flags(config, host, node, leader)]
    state = ServerState(config, is_leader=node == 0)
    if config.device != "CPU":  # Some runtimes show a pod the GPUs that it never asked for.
        state.engine.metrics.gpus.start()
    supervisor = Supervisor(config.restart_policy, state.engine, node)
    for signal_number in _FORWARDED_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, supervisor.forward_signal, signal_number)

    drain_task = asyncio.create_task(_drain_on_signal(state))
    await asyncio.sleep(0)  # The drain's signal handlers must be in place before anyone can know our port.
    listener: Listener | InheritedListener
    if sockets_fd is None:
        listener = Listener(create_app(state))
        http_task = asyncio.create_task(listener.serve([bind(host, port)]))
    else:
        listener = InheritedListener(create_app(state), sockets_fd)
        http_task = asyncio.create_task(listener.serve())
    engine_task = asyncio.create_task(_run_engine(state, supervisor, core_command))
    lag_task = asyncio.create_task(state.engine.metrics.watch_event_loop())
    garbage_task = asyncio.create_task(space_full_collections())
    done, _ = await asyncio.wait([drain_task, engine_task, http_task], return_when=asyncio.FIRST_COMPLETED)

    engine_task.cancel()
    lag_task.cancel()
    garbage_task.cancel()
    state.engine.detach(Phase.STOPPING, "the server is shutting down")
    state.engine.fail_all(ApiError(503, "The server shut down. Send the request again.", code="shut_down"))
    listener.stop()
    await asyncio.gather(supervisor.stop(), http_task)
    renderer.logger.disabled = True  # It would report this kill as a fault, if a probe is under way.
    kill_children()  # The tokenizer's loader and the renderer would outlive us while they import.
    if state.tracer is not None:  # A collector that is down must not hold up the exit.
        flush = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), state.tracer.close)
        await asyncio.wait([flush], timeout=_TRACE_FLUSH_SECONDS)
    for task in done:
        task.result()


def _node_flags(config: EngineConfig, host: str, node: int, leader: str | None) -> list[str]:
    """Returns the flags that tell the core its place in a replica of several nodes."""
    num_nodes = config.parallelism.nodes
    if node >= num_nodes:
        message = f"--node is {node}, but parallelism.nodes is {num_nodes}. Number the nodes from 0."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    if node and not leader:
        raise HostlerError(Reason.INVALID_CONFIG, f"Node {node} needs --leader, with the host of node 0.")
    return [f"--node={node}", f"--leader={leader or ''}", f"--host={host}"] if num_nodes > 1 else []


async def _run_engine(state: ServerState, supervisor: Supervisor, core_command: list[str]) -> None:
    loop = asyncio.get_running_loop()

    def on_progress(progress: str) -> None:
        loop.call_soon_threadsafe(state.engine.on_download_progress, progress)

    def fetch() -> Path:
        check_driver(state.config)
        logger.info("Fetching %s", state.config.model.source)
        return fetch_model(state.config, on_progress, must_fit=True)

    def load_model() -> bytes:
        """Gives the server its model, and returns the tokenizer's JSON, so that the core has the same one."""
        tokenizer = load_tokenizer_in_subprocess(model_dir)
        state.model = ServedModel(model_dir, tokenizer, state.config.server, state.config.engine.hf_overrides)
        state.model.probe_chat_format()
        return tokenizer.tokenizer_json.encode() if tokenizer else b""

    thread = ThreadPoolExecutor(1)  # The loop's own executor would hold up an exit until the download ends.
    model_dir = await loop.run_in_executor(thread, fetch)
    # The core starts while the tokenizer loads, and gets ready only once it can read this file. The file has
    # no name on disk, so nothing is left behind however this process ends.
    with tempfile.TemporaryFile() as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        os.set_inheritable(file.fileno(), True)
        flags = ["--model-dir", str(model_dir), "--tokenizer", f"/dev/fd/{file.fileno()}"]
        cores = asyncio.create_task(supervisor.keep_alive([*core_command, *flags]))
        try:
            file.write(await loop.run_in_executor(thread, load_model))
            file.flush()
            fcntl.lockf(file, fcntl.LOCK_UN)
            gc.freeze()  # A full collection over the imports would pause every stream.
            await cores
        finally:
            cores.cancel()
            await asyncio.gather(cores, return_exceptions=True)


async def _drain_on_signal(state: ServerState) -> None:
    """Waits for a stop signal, and returns when the process may exit. A second signal ends the wait.

    The server goes unready, accepts requests a little longer, finishes those in flight, and
    flushes its cache.
    """
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    handle_signals(STOP_SIGNALS, received.put_nowait)
    first_signal = await received.get()
    start_time = time.monotonic()
    logger.info("%s: draining %d requests", first_signal.name, state.num_requests)

    async def wait_while(condition: Callable[[], bool]) -> None:
        deadline = start_time + state.config.drain_seconds
        while condition() and received.empty() and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    state.draining = True
    if state.is_leader and state.config.parallelism.nodes > 1:
        state.engine.announce_drain()
    if first_signal == signal.SIGTERM:  # Routers take a moment to learn that a pod is going.
        accept_until = start_time + seconds(state.config.server.drain_delay)
        await wait_while(lambda: state.engine.ready and time.monotonic() < accept_until)
    state.accepting = False
    # A replica's pods are stopped together, and the leader's last requests need every one of them.
    await wait_while(lambda: state.num_requests > 0 or state.engine.leader_draining)
    if state.num_requests:
        logger.warning("Ending %d unfinished requests", state.num_requests)
    elif received.empty() and state.engine.flush_cache():
        began = time.monotonic()
        await wait_while(lambda: state.engine.ready and not state.engine.metrics.stats.is_flushed)
        if state.engine.metrics.stats.is_flushed:
            logger.info("Flushed the cache to the NVMe tier in %.1f s", time.monotonic() - began)
        else:
            logger.warning("The drain ended before the NVMe tier had taken the whole cache")
