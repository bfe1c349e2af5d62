# SPDX-License-Identifier: Apache-2.0
"""The `hostler download` command. The operator reads its last line, and its termination message."""

import errno
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.reports import FailureReport, Report
from hostler_api.status import DownloadProgress
from hostler_operator.download.hub import File, Hub
from hostler_operator.download.store import Store

Result = TypeVar("Result")

RETRY_SECONDS = (1.0, 4.0, 15.0)
_PROGRESS_SECONDS = 5
_AT_ONCE = 8
_OTHER_WEIGHTS = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".pt", ".pth")


def download(
    repository: str,
    cache: Annotated[Path, typer.Option()],
    name: Annotated[str, typer.Option()],
    revision: str = "main",
    weights: bool = True,
    termination_log: Path | None = None,
) -> None:
    """Download a model into CACHE/revisions/NAME."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))  # PID 1 would ignore it.
    os.umask(0o002)  # Deployments that share a claim may differ in user.
    outcome: Report
    try:
        outcome = fill(cache, name, Hub(repository), revision, weights)
    except HostlerError as error:
        outcome = FailureReport(reason=error.reason, message=error.message)
    print(outcome.model_dump_json(), flush=True)
    if termination_log is not None:
        termination_log.write_text(outcome.model_dump_json())
    os._exit(isinstance(outcome, FailureReport))  # A normal exit would wait for the other files.


def fill(cache: Path, name: str, hub: Hub, revision: str, with_weights: bool = True) -> DownloadProgress:
    try:
        store = Store(cache)
        with store.locked():
            commit = _patiently(partial(store.pin, name, hub, revision))
            files = _needed(_patiently(partial(store.listing, hub, commit)), hub.repository, with_weights)
            progress = _fetch_all(store, hub, commit, list({file.checksum: file for file in files}.values()))
            store.publish(name, files)
            return progress
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Grow or empty the claim." if is_full else "Check the claim, and pod.fsGroup."
        reason = Reason.MODEL_CACHE_FULL if is_full else Reason.MODEL_DOWNLOAD_FAILED
        raise HostlerError(reason, f"Cannot write the model cache: {error.strerror}. {remedy}") from None


def _needed(files: list[File], repository: str, with_weights: bool) -> list[File]:
    if "config.json" not in {file.name for file in files}:
        message = f"{repository} has no config.json. Name a model in the Hugging Face layout."
        raise HostlerError(Reason.MODEL_NOT_FOUND, message)
    small = [file for file in files if not file.name.endswith((".safetensors", *_OTHER_WEIGHTS))]
    # Mistral publishes its weights twice.
    shards = [f for f in files if f.name.endswith(".safetensors") and not f.name.startswith("consolidated")]
    if with_weights and not shards:
        message = f"{repository} has no safetensors weights, and model.cache takes no other kind."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
    return small + shards * with_weights


def _fetch_all(store: Store, hub: Hub, commit: str, files: list[File]) -> DownloadProgress:
    store.check_space(files)
    total = sum(file.size for file in files)
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        running = {
            threads.submit(
                _patiently, partial(store.fetch, hub, commit, file), partial(store.held_bytes, file)
            )
            for file in files
        }
        while running:
            held = sum(map(store.held_bytes, files))
            print(
                DownloadProgress(commit=commit, done_bytes=held, total_bytes=total).model_dump_json(),
                flush=True,
            )
            ended, running = wait(running, _PROGRESS_SECONDS, FIRST_EXCEPTION)
            for task in ended:
                task.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return DownloadProgress(commit=commit, done_bytes=total, total_bytes=total)


def _patiently(attempt: Callable[[], Result], position: Callable[[], int] = lambda: 0) -> Result:
    """An attempt that got further than all before it earns the retries back."""
    waits, furthest = list(RETRY_SECONDS), position()
    while True:
        try:
            return attempt()
        except HostlerError as error:
            if position() > furthest:
                waits, furthest = list(RETRY_SECONDS), position()
            if error.reason != Reason.MODEL_DOWNLOAD_FAILED or not waits:
                raise
        time.sleep(waits.pop(0))
