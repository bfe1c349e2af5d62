# SPDX-License-Identifier: Apache-2.0
"""The operator's metrics: each deployment's status, for dashboards and alerts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from hostler_api.errors import HostlerError
from hostler_api.metrics import DEPLOYMENT_LABELS, OPERATOR_INFO, OperatorMetric
from hostler_api.reasons import Reason
from hostler_api.status import DeploymentStatus
from hostler_operator import __version__
from hostler_operator.telemetry.instruments import INSTRUMENTS


@dataclass
class _Deployment:
    desired: int = 0
    status: DeploymentStatus | None = None
    events: Counter[str] = field(default_factory=Counter)


class Exporter(Collector):
    """The reconciler writes, and the server's threads read copies."""

    def __init__(self) -> None:
        self._deployments: dict[tuple[str, str], _Deployment] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        for instrument in INSTRUMENTS:
            self.registry.register(instrument)
        Gauge(OPERATOR_INFO, "The running operator.", ["version"], registry=self.registry).labels(
            __version__
        ).set(1)

    def serve(self, port: int) -> None:
        try:
            start_http_server(port, registry=self.registry)
        except OSError as error:
            message = f"Cannot serve metrics on port {port}: {error.strerror}. Choose another --metrics-port."
            raise HostlerError(Reason.INVALID_CONFIG, message) from None

    def record(self, namespace: str, name: str, desired_replicas: int, status: DeploymentStatus) -> None:
        deployment = self._deployments.setdefault((namespace, name), _Deployment())
        deployment.desired, deployment.status = desired_replicas, status

    def count_event(self, namespace: str, name: str, reason: str) -> None:
        self._deployments.setdefault((namespace, name), _Deployment()).events[reason] += 1

    def forget(self, namespace: str, name: str) -> None:
        self._deployments.pop((namespace, name), None)

    def collect(self) -> Iterator[Family]:
        families = {}
        for metric in OperatorMetric:
            make = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            families[metric] = make(
                metric.exported, metric.meaning, labels=[*DEPLOYMENT_LABELS, *metric.labels]
            )
        for key, deployment in self._deployments.copy().items():
            for metric, labels, value in _samples(deployment):
                families[metric].add_metric([*key, *labels], value)
        yield from families.values()


def _samples(deployment: _Deployment) -> Iterator[tuple[OperatorMetric, list[str], int]]:
    for reason, count in dict(deployment.events).items():
        yield OperatorMetric.EVENTS, [reason], count
    if (status := deployment.status) is None:
        return
    replicas = {
        "desired": deployment.desired,
        "ready": status.ready_replicas,
        "updated": status.updated_replicas,
    }
    for state, count in replicas.items():
        yield OperatorMetric.REPLICAS, [state], count
    for condition in status.conditions:
        yield OperatorMetric.CONDITION, [condition.type, condition.reason], int(condition.status == "True")
    for role, revision in (("target", status.target_revision), ("current", status.current_revision)):
        if revision:
            yield OperatorMetric.REVISION, [role, revision, ""], 1
    if failed := status.failed_revision:
        yield OperatorMetric.REVISION, ["failed", failed.name, failed.reason], 1
