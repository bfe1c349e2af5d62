# SPDX-License-Identifier: Apache-2.0
"""Reads the metrics of every deployment's replicas, a bounded number at once."""

import asyncio
import logging

import httpx

from hostler_operator.health.history import Series, parse_metrics
from hostler_operator.telemetry.instruments import SCRAPES
from hostler_operator.turns import Turns

_TIMEOUT_SECONDS = 4
_MOST_BYTES = 2 * 2**20
_log = logging.getLogger(__name__)


class Scraper:
    def __init__(self, http: httpx.AsyncClient, at_once: int) -> None:
        self._http = http
        self._sound = Turns("scrapes", at_once)
        # However many replicas hang, they wait only for each other.
        self._doubtful = Turns("doubtful_scrapes", at_once)

    async def read(self, url: str, answered_last_time: bool) -> dict[Series, float] | None:
        """None if that fails. The probes judge the replica's health."""
        async with (self._sound if answered_last_time else self._doubtful).take():
            try:
                values = parse_metrics(await self._download(f"{url}/metrics"))
            except (httpx.HTTPError, TimeoutError, ValueError, LookupError) as error:
                _log.debug("Cannot scrape %s: %r", url, error)
                values = None
        SCRAPES.labels("done" if values else "failed").inc()
        return values

    async def _download(self, url: str) -> str:
        async with asyncio.timeout(_TIMEOUT_SECONDS), self._http.stream("GET", url) as answer:
            content = bytearray()
            async for chunk in answer.raise_for_status().aiter_raw():
                content += chunk
                if len(content) > _MOST_BYTES:
                    raise ValueError("too many metrics")
        return content.decode()
