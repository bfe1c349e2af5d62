# SPDX-License-Identifier: Apache-2.0
"""Picks a request's replica by rendezvous hashing of its conversation's opening, with bounded load.

Rendezvous hashing needs no memory of past requests: every router, and one that has just started, agrees on
a conversation's replica. A replica that comes or goes moves only its own share.
"""

import asyncio
import hashlib
import logging
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from hostler_operator.router.upstream import host_and_port

_RESOLVE_SECONDS = 1
_STALE_SECONDS = 5
_RESOLVE_WAIT_SECONDS = 0.25
_EJECTION_SECONDS = 10
# A replica is passed over once it has this much more in flight than the mean.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 4
_log = logging.getLogger(__name__)


class ReplicaPool:
    """The addresses of the serving replicas, with this router's load on each and its recent failures."""

    def __init__(self, service: str, headless_service: str | None = None, token: str | None = None) -> None:
        """Both Services are HOST:PORT. `service` is the last resort, and learns of a change sooner than DNS.

        DNS may list an address that has since gone to another pod, so each must prove that it has `token`.
        """
        self.token = token
        self.service = service
        self.headless_service = headless_service
        self.addresses: set[str] = set()
        self._logged: set[str] = set()
        self._resolved_at = -math.inf
        self._resolving: asyncio.Task[None] | None = None
        self._in_flight: Counter[str] = Counter()
        self._ejected_at: dict[str, float] = {}
        self._unverified_met_at = -math.inf
        self._old_engine_met_at = -math.inf

    @property
    def has_unverified_address(self) -> bool:
        return time.monotonic() - self._unverified_met_at < _EJECTION_SECONDS

    @property
    def has_old_engine(self) -> bool:
        """Whether the Service has lately led to an engine with no token. No proof is then asked for."""
        return time.monotonic() - self._old_engine_met_at < _EJECTION_SECONDS

    def candidates(self, affinity: bytes | None) -> list[str]:
        """Returns the replicas in the order to try them. With no affinity, the order is random."""
        if not self.token or (self.has_unverified_address and not self.has_old_engine):
            return []
        now = time.monotonic()
        key = affinity or os.urandom(8)
        self._ejected_at = {
            address: since for address, since in self._ejected_at.items() if now - since < _EJECTION_SECONDS
        }
        healthy = self.addresses - self._ejected_at.keys()
        mean_load = sum(self._in_flight[address] for address in healthy) / max(1, len(healthy))

        def sort_key(address: str) -> tuple[bool, bytes]:
            is_overloaded = self._in_flight[address] >= _LOAD_FACTOR * mean_load + _LOAD_SLACK
            return is_overloaded, hashlib.sha256(key + address.encode()).digest()

        return sorted(healthy, key=sort_key)

    @contextmanager
    def track_request(self, address: str) -> Iterator[None]:
        self._in_flight[address] += 1
        try:
            yield
        finally:
            self._in_flight -= Counter([address])  # This form drops an address whose count reaches zero.

    def eject(self, address: str) -> None:
        """Leaves a replica that could not be reached out of `candidates` for a few seconds."""
        self._ejected_at[address] = time.monotonic()

    def note_unverified_address(self) -> None:
        """Leaves all requests to the Service for a few seconds.

        The address that gave no proof may be an older engine's, and the newer ones must not get its share.
        """
        self._unverified_met_at = time.monotonic()

    def note_old_engine(self) -> None:
        if not self.has_old_engine:
            _log.info("%s leads to an engine of 0.1.0, so no proof is asked for while it does", self.service)
        self._old_engine_met_at = time.monotonic()

    async def discover(self) -> NoReturn:
        """Keeps `addresses` up to date. DNS lists the serving replicas, so the proxy needs no API access."""
        while True:
            await self._resolve()
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def refresh(self) -> None:
        """Does the same for each request, so that a model which nobody asks for costs no queries."""
        age = time.monotonic() - self._resolved_at
        if age < _RESOLVE_SECONDS:
            return
        if self._resolving is None or self._resolving.done():
            self._resolving = asyncio.create_task(self._resolve())
        if age > _STALE_SECONDS:
            self.addresses = set()
            await asyncio.wait([self._resolving], timeout=_RESOLVE_WAIT_SECONDS)

    async def _resolve(self) -> None:
        addresses = set()
        if self.headless_service is not None:
            name, port = host_and_port(self.headless_service)
            try:
                found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):
                found = []
            hosts = {str(address[0]) for *_, address in found}
            addresses = {f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts}
        if addresses != self._logged:
            fields = {"service": self.headless_service}
            _log.info("Replicas: %s", ", ".join(sorted(addresses)) or "none", extra={"fields": fields})
        self.addresses = self._logged = addresses
        self._resolved_at = time.monotonic()
