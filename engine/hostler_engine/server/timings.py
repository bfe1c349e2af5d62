# SPDX-License-Identifier: Apache-2.0
"""The histograms of a sequence's life."""

import time

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics

from hostler_api.metrics import COMMON_LABELS, Metric

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Timings:
    def __init__(self, registry: CollectorRegistry, labels: tuple[str, ...]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._histograms = {
            metric: Histogram(
                metric.exported,
                metric.meaning,
                COMMON_LABELS,
                registry=registry,
                buckets=_SECONDS if metric.exported.endswith("_seconds") else _TOKENS,
            ).labels(*labels)
            for metric in Metric
            if metric.kind == "histogram"
        }

    def observe(self, metric: Metric, value: float) -> None:
        self._histograms[metric].observe(value)


class Stopwatch:
    """Times one sequence, from the arrival of its request. Make it when the sequence is submitted."""

    def __init__(self, timings: Timings, arrived: float) -> None:
        self._observe = timings.observe
        self._arrived = arrived
        self._submitted = self._scheduled = self._first = self._last = time.monotonic()

    def first_output(self, queue_seconds: float) -> None:
        self._first = self._last = time.monotonic()
        self._scheduled = min(self._submitted + queue_seconds, self._first)
        self._observe(Metric.TIME_TO_FIRST_TOKEN, self._first - self._arrived)
        self._observe(Metric.QUEUE_TIME, queue_seconds)
        self._observe(Metric.PREFILL_TIME, self._first - self._scheduled)

    def later_output(self) -> None:
        previous, self._last = self._last, time.monotonic()
        self._observe(Metric.INTER_TOKEN_LATENCY, self._last - previous)

    def finished(self, prompt_tokens: int, generated_tokens: int) -> None:
        self._observe(Metric.REQUEST_LATENCY, self._last - self._arrived)
        self._observe(Metric.INFERENCE_TIME, self._last - self._scheduled)
        self._observe(Metric.DECODE_TIME, self._last - self._first)
        self._observe(Metric.PROMPT_LENGTH, prompt_tokens)
        self._observe(Metric.GENERATION_LENGTH, generated_tokens)
        if generated_tokens > 1:
            self._observe(Metric.TIME_PER_TOKEN, (self._last - self._first) / (generated_tokens - 1))
