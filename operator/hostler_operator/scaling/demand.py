# SPDX-License-Identifier: Apache-2.0
"""How many replicas the load of one moment calls for."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from hostler_api.metrics import Metric
from hostler_api.spec.autoscaling import Targets
from hostler_operator.health.history import History

_HEADROOM = 0.8  # Replicas go only if the others would stay under this share of their limits.


@dataclass(frozen=True)
class Load:
    """Sums over the replicas that were measured."""

    replicas: int
    running: float = 0
    waiting: float = 0
    kv_cache_usage: float = 0
    preemptions_per_minute: int = 0

    def __str__(self) -> str:
        return (
            f"{self.running:.0f} sequences run and {self.waiting:.0f} wait on {self.replicas} replicas, "
            f"{self.kv_cache_usage / self.replicas:.0%} of the cache is in use, "
            f"and {self.preemptions_per_minute} were preempted in a minute"
        )


def load_of(histories: Collection[History], now: float) -> Load:
    def total(metric: Metric) -> float:
        return sum(history.latest.get((metric, ""), 0) for history in histories)

    preemptions = sum(history.rise(Metric.PREEMPTIONS, since=now - 60) for history in histories)
    return Load(
        len(histories),
        total(Metric.RUNNING),
        total(Metric.WAITING),
        total(Metric.KV_CACHE_USAGE),
        preemptions,
    )


def replicas_for(load: Load, targets: Targets, max_sequences: int) -> int:
    """It rests on the replicas that serve, so asking again while new ones load adds no more."""
    sequences = load.running + load.waiting
    caches = 100 * load.kv_cache_usage / targets.kv_cache_usage_percent
    # An empty queue does not mean that replicas are idle, so they stay while their sequences need them.
    wanted = [min(load.replicas, max(sequences / max_sequences, caches) / _HEADROOM), caches]
    if load.waiting > targets.waiting * load.replicas:
        # A replica with a queue runs all that it can, which its cache may hold below max_sequences.
        wanted.append(sequences / (max(1, load.running / load.replicas) + targets.waiting))
    if load.preemptions_per_minute:
        is_too_many = load.preemptions_per_minute > targets.preemptions_per_minute * load.replicas
        wanted.append(load.replicas + is_too_many)
    return math.ceil(round(max(wanted), 6))
