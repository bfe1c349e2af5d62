# SPDX-License-Identifier: Apache-2.0
"""Work that outlasts a pass: scraping, qualifying, canaries. Each pass says which errands it wants."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Mapping

from hostler_api.errors import HostlerError
from hostler_operator.cluster.api import ApiError
from hostler_operator.qualify.server import InterruptionError

Errand = Callable[[], Awaitable[None]]

_RETRY_SECONDS = 5
_log = logging.getLogger(__name__)


class Errands:
    def __init__(self, on_news: Callable[[], None]) -> None:
        self._on_news = on_news
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self.interruptions: dict[Hashable, str] = {}
        """What last got in the way of each errand that has not yet come to its end."""

    def keep(self, wanted: Mapping[Hashable, Errand]) -> None:
        """Starts those that do not run, and cancels all others. A key holds all that its errand rests on."""
        for key in self._tasks.keys() - wanted.keys():
            self._tasks.pop(key).cancel()
            self.interruptions.pop(key, None)
        for key, errand in wanted.items():
            if key not in self._tasks or self._tasks[key].done():
                self._tasks[key] = asyncio.create_task(self._see_through(key, errand))

    async def _see_through(self, key: Hashable, errand: Errand) -> None:
        while True:
            try:
                await errand()
            except Exception as error:
                is_foreseen = isinstance(error, InterruptionError | HostlerError | ApiError)
                cause = (str(error) if is_foreseen else repr(error))[:500]
                if self.interruptions.get(key) != cause:
                    _log.warning("An errand was interrupted: %s", cause, exc_info=not is_foreseen)
                    self.interruptions[key] = cause
                    self._on_news()
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self.interruptions.pop(key, None)
                return self._on_news()
