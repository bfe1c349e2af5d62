# SPDX-License-Identifier: Apache-2.0
"""Compares the errors and the latency of two revisions that serve side by side.

A rise counts only if it passes its tolerance, and is too large to be chance.
"""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from hostler_api.metrics import Metric
from hostler_api.reasons import Reason
from hostler_api.spec.rollout import TrafficTolerances
from hostler_operator.health.diagnosis import Fault
from hostler_operator.parsing.prometheus import read_samples

_STANDARD_ERRORS = 3.5  # More than is usual, since the comparison is repeated at every scrape.
_MIN_FAILURES = 3
_MIN_TIMINGS = 10
# A revision may refuse what its predecessor took, such as a long prompt. It has no say in these.
_CLIENTS_OWN = ("401", "403", "499")
_LATENCIES = {
    Metric.TIME_TO_FIRST_TOKEN.exported: "time to the first token",
    Metric.TIME_PER_TOKEN.exported: "time for each later token",
}

Counts = dict[tuple[str, str | float], float]
"""Counters, by a metric's name and a part of it: `all`, `failed`, `sum`, or a bucket's upper bound."""


def parse_traffic(text: str) -> Counts:
    """Raises ValueError for text that is not Prometheus'."""
    counts: Counts = defaultdict(float)
    for sample in read_samples(text, [Metric.RESPONSES.exported]):
        path = sample.labels.get("path", "/v1/")  # Under vLLM, responses are counted by status alone.
        if path.startswith("/v1/") and sample.labels["status"] not in _CLIENTS_OWN:
            counts[sample.name, "all"] += sample.value
            counts[sample.name, "failed"] += sample.value if int(sample.labels["status"]) >= 400 else 0
    for sample in read_samples(text, [Metric.FINISHED.exported]):
        counts[sample.name, "all"] += sample.value
        counts[sample.name, "failed"] += sample.value if sample.labels["finished_reason"] == "error" else 0
    for name in _LATENCIES:
        for sample in read_samples(text, [f"{name}_bucket", f"{name}_sum"]):
            counts[name, float(sample.labels["le"]) if "le" in sample.labels else "sum"] += sample.value
    return dict(counts)


class _Timings(NamedTuple):
    number: float
    mean: float
    variance: float


class Traffic:
    """What one revision's replicas have answered since each was first read."""

    def __init__(self) -> None:
        self._totals: Counts = {}
        self._latest: dict[str, Counts] = {}

    def add(self, pod: str, counts: Counts) -> None:
        before = self._latest.get(pod, counts)
        if any(value < before.get(key, 0) for key, value in counts.items()):  # The container has restarted.
            before = {}
        for key, value in counts.items():
            self._totals[key] = self._totals.get(key, 0) + value - before.get(key, 0)
        self._latest[pod] = counts

    @property
    def requests(self) -> int:
        return self._count("all")

    @property
    def failures(self) -> int:
        return self._count("failed")

    def comparable_with(self, other: "Traffic") -> "Traffic":
        """Leaves out the responses if `other` counts none, as a vLLM pod of 0.1.0 does not."""
        responses = Metric.RESPONSES.exported
        if (responses, "all") in other._totals:
            return self
        sequences = Traffic()
        sequences._totals = {key: value for key, value in self._totals.items() if key[0] != responses}
        return sequences

    def timings(self, name: str) -> _Timings:
        """The mean is exact. For the variance, each bucket's values are taken to be evenly spread."""
        buckets = sorted(
            (bound, count)
            for (own, bound), count in self._totals.items()
            if own == name and isinstance(bound, float)
        )
        if not buckets or (number := buckets[-1][1]) <= 0:
            return _Timings(0, 0, 0)
        mean = 0.0
        mean_square = 0.0
        for (low, below), (bound, count) in pairwise([(0.0, 0.0), *buckets]):
            high = bound if math.isfinite(bound) else 2 * low
            mean += (count - below) / number * (low + high) / 2
            mean_square += (count - below) / number * (low * low + low * high + high * high) / 3
        exact_mean = self._totals.get((name, "sum"), 0) / number
        return _Timings(number, exact_mean, max(0, mean_square - mean * mean))

    def _count(self, part: str) -> int:
        """A stream that fails shows only among the sequences, and a refusal only among the responses."""
        metrics = (Metric.RESPONSES, Metric.FINISHED)
        return round(max(self._totals.get((metric.exported, part), 0) for metric in metrics))


def regression(new: Traffic, old: Traffic, tolerances: TrafficTolerances) -> Fault | None:
    """Returns how the new revision is worse than the old one, if it certainly is."""
    new = new.comparable_with(old)
    if new.failures >= _MIN_FAILURES and old.requests:
        rise = new.failures / new.requests - old.failures / old.requests
        if rise > tolerances.error_percent / 100 and _are_failures_uneven(new, old):
            numbers = f"{new.failures} of its {new.requests} requests failed"
            return Fault(
                Reason.ERROR_RATE_ROSE, f"{numbers}, and {old.failures} of the old revision's {old.requests}."
            )
    allowed = 1 + tolerances.latency_percent / 100
    for name, meaning in _LATENCIES.items():
        ours = new.timings(name)
        theirs = old.timings(name)
        if min(ours.number, theirs.number) < _MIN_TIMINGS:
            continue
        error = math.sqrt(ours.variance / ours.number + allowed**2 * theirs.variance / theirs.number)
        if ours.mean - allowed * theirs.mean > _STANDARD_ERRORS * error:
            numbers = f"{1000 * ours.mean:.0f} ms, and the old revision's {1000 * theirs.mean:.0f} ms"
            return Fault(Reason.LATENCY_ROSE, f"Its mean {meaning} was {numbers}.")
    return None


def _are_failures_uneven(new: Traffic, old: Traffic) -> bool:
    """The G-test, which unlike a normal approximation still holds where few requests have failed."""
    share = (new.failures + old.failures) / (new.requests + old.requests)
    cells = [(side.failures, side.requests * share) for side in (new, old)]
    cells += [(side.requests - side.failures, side.requests * (1 - share)) for side in (new, old)]
    return 2 * sum(seen * math.log(seen / due) for seen, due in cells if seen > 0) > _STANDARD_ERRORS**2
