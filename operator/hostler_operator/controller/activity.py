# SPDX-License-Identifier: Apache-2.0
"""Follows a gateway's pods, to learn at once for which deployments they hold requests."""

import asyncio
import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import NoReturn
from urllib.parse import urlencode

import httpx

from hostler_api.gateway_config import ACTIVITY_PATH, ACTIVITY_WAIT_SECONDS, Activity
from hostler_operator.controller.tasks import BackgroundTasks
from hostler_operator.http_clients import read_bounded

_TIMEOUT_SECONDS = ACTIVITY_WAIT_SECONDS + 5
_RETRY_SECONDS = 0.5
_PAUSE_SECONDS = 0.05  # A flood of refused requests ends every poll at once.
_MAX_BYTES = 2**20
_log = logging.getLogger(__name__)


class ActivityMonitor:
    def __init__(
        self, http: httpx.AsyncClient, token: str, on_held: Callable[[frozenset[str]], None]
    ) -> None:
        """`on_held` gets the deployments with held requests, once every pod has been asked."""
        self._http = http
        self._token = token
        self._on_held = on_held
        self._held: dict[str, frozenset[str] | None] = {}
        self._tasks = BackgroundTasks(lambda: None, _RETRY_SECONDS)

    def follow(self, urls: Collection[str]) -> None:
        """`urls` are those of the pods' admin ports."""
        self._held = {url: self._held.get(url) for url in urls}
        self._tasks.sync({url: partial(self._poll, url) for url in urls})
        self._publish()

    def stop(self) -> None:
        self._tasks.sync({})

    async def _poll(self, url: str) -> NoReturn:
        """A pod that does not answer holds nothing. It is starting, or has gone with its requests."""
        cursor = ""
        while True:
            address = f"{url}/{self._token}{ACTIVITY_PATH}?{urlencode({'after': cursor})}"
            try:
                content = await read_bounded(self._http, address, _TIMEOUT_SECONDS, _MAX_BYTES)
                activity = Activity.model_validate_json(content)
            except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
                _log.debug(
                    "Cannot read the activity of %s: %s", url, repr(error).replace(self._token, "TOKEN")
                )
                activity = Activity(cursor="", uptime_seconds=0, models={})
            cursor = activity.cursor
            self._held[url] = frozenset(name for name, model in activity.models.items() if model.held)
            self._publish()
            await asyncio.sleep(_PAUSE_SECONDS if cursor else _RETRY_SECONDS)

    def _publish(self) -> None:
        held = frozenset(name for names in self._held.values() for name in names or ())
        if held or None not in self._held.values():
            self._on_held(held)
