# SPDX-License-Identifier: Apache-2.0
from hostler_api.metrics import OPERATOR_INFO, OperatorMetric
from hostler_api.status import DeploymentStatus
from hostler_operator.health.exporter import Exporter
from hostler_operator.telemetry.instruments import INSTRUMENTS
from tests.support.deployments import CHECKOUT


def status(reason, holds, **fields):
    condition = {"type": "Degraded", "status": holds, "reason": reason, "message": ""}
    condition |= {"observedGeneration": 1, "lastTransitionTime": "2026-01-01T00:00:00Z"}
    return DeploymentStatus.model_validate({"conditions": [condition]} | fields)


def series(exporter):
    """Each deployment's samples, by the metric's last word and its labels' values."""
    return {
        (sample.name.removeprefix("hostler_deployment_"), *sample.labels.values()): sample.value
        for family in exporter.collect()
        for sample in family.samples
    }


def test_the_metrics_follow_the_status_and_leave_with_the_deployment():
    exporter = Exporter()
    exporter.count_event("ns", "m", "RolledBack")
    exporter.record("ns", "m", 2, status("Healthy", "False", targetRevision="a"))
    failed = {"name": "b", "reason": "EngineHung", "message": ""}
    exporter.record(
        "ns",
        "m",
        3,
        status("EngineHung", "True", readyReplicas=1, currentRevision="a", failedRevision=failed),
    )
    assert series(exporter) == {
        ("condition", "ns", "m", "Degraded", "EngineHung"): 1,
        ("replicas", "ns", "m", "desired"): 3,
        ("replicas", "ns", "m", "ready"): 1,
        ("replicas", "ns", "m", "updated"): 0,
        ("revision_info", "ns", "m", "current", "a", ""): 1,
        ("revision_info", "ns", "m", "failed", "b", "EngineHung"): 1,
        ("events_total", "ns", "m", "RolledBack"): 1,
    }
    exporter.forget("ns", "m")
    assert series(exporter) == {}


def test_every_metric_is_documented():
    page = (CHECKOUT / "docs/monitoring.md").read_text()
    for name in [OPERATOR_INFO, *(metric.exported for metric in OperatorMetric)]:
        assert f"| `{name}` |" in page
    for (family,) in (instrument.describe() for instrument in INSTRUMENTS):
        assert f"| `{family.name}{'_total' * (family.type == 'counter')}` |" in page
