# SPDX-License-Identifier: Apache-2.0
"""Runs passes: one at a time for each deployment, a bounded number in all, and again after a failure."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

Key = tuple[str, str]

_CONCURRENT_PASSES = 8
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60.0
_log = logging.getLogger(__name__)


class WorkQueue:
    def __init__(self, run_pass: Callable[[str, str], Awaitable[float | None]]) -> None:
        """`run_pass` returns the seconds until it should run again, or None for never."""
        self._run_pass = run_pass
        self._turns = asyncio.Semaphore(_CONCURRENT_PASSES)
        self._workers: dict[Key, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def wake(self, namespace: str, name: str) -> None:
        """Any number of calls during a pass lead to one more pass."""
        key = (namespace, name)
        if key in self._workers:
            self._workers[key][0].set()
        else:
            woken = asyncio.Event()
            self._workers[key] = (woken, asyncio.create_task(self._work(key, woken)))

    async def close(self) -> None:
        tasks = [task for _, task in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _work(self, key: Key, woken: asyncio.Event) -> None:
        retry = _FIRST_RETRY_SECONDS
        while True:
            try:
                async with self._turns:
                    woken.clear()
                    delay = await self._run_pass(*key)
                retry = _FIRST_RETRY_SECONDS
            except Exception as error:
                details = _log.isEnabledFor(logging.DEBUG)
                _log.warning("%s/%s: trying again in %g s after %r", *key, retry, error, exc_info=details)
                delay, retry = retry, min(retry * 2, _LAST_RETRY_SECONDS)
            if delay is None and not woken.is_set():
                del self._workers[key]
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await woken.wait()
