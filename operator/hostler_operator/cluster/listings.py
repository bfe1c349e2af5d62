# SPDX-License-Identifier: Apache-2.0
"""A deployment's objects as they were last listed, so that a pass lists only the kinds that have changed.

Watches never fill it: an event or a write of ours only drops a kind. So a pass always sees its own writes,
and whatever it misses of others' is about to wake it again.
"""

import json
import time
from collections import Counter
from dataclasses import dataclass

from hostler_operator.cluster.api import Api
from hostler_operator.resources.metadata import Manifest, Owner, name_of

_MOST_SECONDS = 60  # In case a watch has gone silent.


@dataclass(frozen=True)
class _Listing:
    moment: float
    text: str
    """JSON takes a tenth of the memory of the objects, and no reader can change it."""
    versions: dict[str, int]


class Listings:
    def __init__(self) -> None:
        self.reuses = 0
        self._listings: dict[str, _Listing] = {}
        self._changes: Counter[str] = Counter()

    async def of(self, kind: str, api: Api, owner: Owner) -> list[Manifest]:
        listing, now = self._listings.get(kind), time.monotonic()
        if listing is not None and now - listing.moment < _MOST_SECONDS:
            self.reuses += 1
            return list(json.loads(listing.text))
        changes = self._changes[kind]
        items = await api.find(kind, owner.namespace, labelSelector=owner.selector_text)
        for item in items:
            item["metadata"].pop("managedFields", None)
        if changes == self._changes[kind]:
            versions = {name_of(item): int(item["metadata"]["resourceVersion"]) for item in items}
            self._listings[kind] = _Listing(now, json.dumps(items), versions)
        return items

    def has_seen(self, kind: str, name: str, version: int) -> bool:
        return kind in self._listings and self._listings[kind].versions.get(name, 0) >= version

    def drop(self, kind: str) -> None:
        self._changes[kind] += 1
        self._listings.pop(kind, None)

    def drop_all(self) -> None:
        self._listings.clear()
