# SPDX-License-Identifier: Apache-2.0
"""Pauses at a share of traffic: the comparison, and whole reconciles over pods that export metrics."""

import asyncio
import random
from functools import partial
from unittest import mock

import httpx
import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from hostler_api.metrics import Metric
from hostler_api.spec.rollout import TrafficTolerances
from hostler_operator.health.traffic import Traffic, parse_traffic, regression
from hostler_operator.kube.list_cache import ListCache
from tests.support.toy_cluster import ToyCluster

BUCKETS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]


class Meter:
    """The metrics of one engine."""

    def __init__(self, seed=0, *, failing=0.0, status="500", first_token=0.2, later_token=0.02):
        self._random = random.Random(seed)
        self._behaviour = failing, status, first_token, later_token
        self._registry = registry = CollectorRegistry()
        self._responses = Counter(Metric.RESPONSES.exported, "", ["path", "status"], registry=registry)
        self._finished = Counter(Metric.FINISHED.exported, "", ["finished_reason"], registry=registry)
        self._times = [
            Histogram(metric.exported, "", buckets=BUCKETS, registry=registry)
            for metric in (Metric.TIME_TO_FIRST_TOKEN, Metric.TIME_PER_TOKEN)
        ]

    def after(self, requests):
        failing, status, *medians = self._behaviour
        for _ in range(requests):
            fails = self._random.random() < failing
            self._responses.labels("/v1/completions", status if fails else "200").inc()
            if not fails or status == "200":
                self._finished.labels("error" if fails else "stop").inc()
                for histogram, median in zip(self._times, medians, strict=True):
                    histogram.observe(median * self._random.lognormvariate(0, 0.7))
        return generate_latest(self._registry).decode()


def compared(new, old, scrapes=10, requests=30):
    traffic = {new: Traffic(), old: Traffic()}
    for _ in range(scrapes):
        for meter, counted in traffic.items():
            counted.add("pod", parse_traffic(meter.after(requests)))
        if fault := regression(*traffic.values(), TrafficTolerances()):
            return fault.reason
    return None


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ({"failing": 0.2}, "ErrorRateRose"),
        ({"failing": 0.2, "status": "200"}, "ErrorRateRose"),
        ({"failing": 0.2, "status": "400"}, "ErrorRateRose"),
        ({"failing": 0.2, "status": "401"}, None),
        ({"first_token": 0.5}, "LatencyRose"),
        ({"later_token": 0.05}, "LatencyRose"),
        ({"first_token": 0.26}, None),
        ({"first_token": 0.05}, None),
    ],
)
def test_only_a_rise_past_its_tolerance_counts(new, reason):
    assert compared(Meter(1, **new), Meter(2)) == reason


def test_refusals_are_no_rise_beside_a_revision_that_counts_none():
    """Both refuse a fifth of the requests."""
    old = Meter(2, failing=0.2, status="400")
    old._registry.unregister(old._responses)
    assert compared(Meter(1, failing=0.2, status="400"), old) is None


def test_chance_is_no_rise():
    meters = ((Meter(seed, failing=0.1), Meter(-seed, failing=0.1)) for seed in range(100, 120))
    assert not any(compared(new, old, requests=5) for new, old in meters)


def test_neither_earlier_requests_nor_a_restart_are_miscounted():
    traffic = Traffic()
    meter = Meter()
    for text in (meter.after(100), meter.after(7), Meter().after(3)):
        traffic.add("pod", parse_traffic(text))
    assert traffic.requests == 10


def listed_anew(_cache, kind, api, owner):
    """No watch tells the operator what the kubelet has done."""
    return api.list_objects(kind, owner.namespace)


class Serving(ToyCluster):
    """One operator runs throughout. Each scrape of a pod finds that it has answered more requests."""

    def __init__(self, replicas, new, *percents):
        super().__init__(replicas=replicas)
        self.settle()
        self.old = self.status["currentRevision"]
        self.per_scrape = 0
        self._new = new
        self._meters = {}
        pauses = [{"percent": percent, "duration": "50ms", "minRequests": 100} for percent in percents]
        self.edit(server={"maxQueue": 7}, rollout={"pauses": pauses})

    def revisions(self):
        return sorted(
            "old" if item["metadata"]["name"].startswith(self.old) else "new" for item in self.all("pods")
        )

    def operate_until(self, condition):
        async def run():
            async with self.controller(self.defaults, scrape_interval="10ms") as controller:
                controller.queue.halt()  # A scrape would add a reconcile between two looks at the pods.
                for _ in range(200):
                    await controller.reconcile("team", "demo")
                    self.run_kubelet()
                    if condition():
                        return
                    await asyncio.sleep(0.01)
            raise AssertionError(self.status)

        client = partial(httpx.AsyncClient, transport=httpx.MockTransport(self._answer_as_pod))
        with (
            mock.patch("httpx.AsyncClient", client),
            mock.patch.object(ListCache, "list_objects", listed_anew),
        ):
            asyncio.run(run())

    def _answer_as_pod(self, request):
        pods = [pod for pod in self.all("pods") if pod["status"]["podIP"] == request.url.host]
        if request.url.path != "/metrics" or not pods:
            return super()._answer_as_pod(request)
        name = pods[0]["metadata"]["name"]
        if name not in self._meters:
            self._meters[name] = Meter(len(self._meters), **{} if name.startswith(self.old) else self._new)
        return httpx.Response(
            200, stream=httpx.ByteStream(self._meters[name].after(self.per_scrape).encode())
        )


def pause(cluster, revisions):
    cluster.operate_until(
        lambda: cluster.status["reason"] == "ComparingTraffic" and cluster.revisions() == revisions
    )


@pytest.mark.slow
def test_a_rollout_waits_for_traffic_at_each_pause_and_a_new_operator_repeats_none_that_was_passed():
    cluster = Serving(4, {}, 25, 75)
    pause(cluster, ["new", "old", "old", "old"])
    turns = iter(range(10, -1, -1))
    cluster.operate_until(lambda: not next(turns))
    assert (cluster.revisions().count("new"), cluster.status.get("passedPauses")) == (1, None)

    cluster.per_scrape = 40
    cluster.operate_until(lambda: cluster.status.get("passedPauses"))
    cluster.per_scrape = 0
    pause(cluster, ["new", "new", "new", "old"])
    assert "3 of 4 serving replicas" in cluster.condition("Progressing")["message"]

    cluster.per_scrape = 40
    cluster.operate_until(lambda: cluster.condition("Progressing")["reason"] == "Settled")
    assert (cluster.revisions(), cluster.status.get("passedPauses")) == (["new"] * 4, None)


@pytest.mark.parametrize(
    ("new", "reason", "at_once"),
    [
        ({"failing": 0.5}, "ErrorRateRose", ["old"]),
        ({"first_token": 2}, "LatencyRose", ["new", "old", "old"]),
    ],
)
def test_a_rise_sends_it_back_and_failing_replicas_do_not_wait_for_their_successors(new, reason, at_once):
    cluster = Serving(2, new, 50)
    pause(cluster, ["new", "old"])
    cluster.per_scrape = 40
    cluster.operate_until(lambda: cluster.status.get("failedRevision"))
    assert (cluster.status["reason"], cluster.revisions()) == (reason, at_once)
    assert cluster.settle().revisions() == ["old", "old"]


def test_a_lone_replica_stays_beside_its_successor_until_a_promotion():
    cluster = Serving(1, {}, 10)
    assert cluster.settle().revisions() == ["new", "old"]
    cluster.promote()
    assert cluster.settle().revisions() == ["new"]
