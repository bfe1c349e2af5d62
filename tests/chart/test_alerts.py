# SPDX-License-Identifier: Apache-2.0
"""Each alert under `promtool test rules`: a fault fires it alone, and a near miss fires nothing."""

import re
import subprocess

import pytest
import yaml

from hostler_api.metrics import OPERATOR_INFO, Metric, OperatorMetric
from tests.support.deployments import CHECKOUT
from tests.support.monitoring import ALERTS_FILE, alerts, program, targets

MINUTES = 150
OURS = 'namespace="ns",hostler_dev_deployment="m",pod="m-0"'
FIRST_TOKEN = "vllm:time_to_first_token_seconds_bucket"
READY, DESIRED = (f'hostler_deployment_replicas{{state="{state}"}}' for state in ("ready", "desired"))
CURRENT = 'hostler_deployment_revision_info{role="current",revision="r"}'
FAILED = 'hostler_deployment_revision_info{role="failed",revision="r",reason="EngineHung"}'
DEGRADED = 'hostler_deployment_condition{type="Degraded",reason="EngineHung"}'
PROGRESSING = 'hostler_deployment_condition{type="Progressing",reason="RollingOut"}'
RESTARTS = 'hostler_engine_restarts_total{cause="hang"}'
ERRORS = 'vllm:request_success_total{finished_reason="error"}'
TIER = 'hostler_cache_tier_enabled{tier="nvme"}'
REJECTED = 'hostler_cache_tier_rejected_total{tier="nvme"}'


def steady(value):
    return f"{value}+0x{MINUTES}"


def rising(each_minute):
    return f"0+{each_minute}x{MINUTES}"


def lately(before, after, minutes):
    return f"{before}+0x{MINUTES - minutes} {after}+0x{minutes}"


def responses(status):
    return f'hostler_http_responses_total{{status="{status}"}}'


HEALTHY = {
    f"{OPERATOR_INFO}{{}}": steady(1),
    READY: steady(2),
    DESIRED: steady(2),
    CURRENT: steady(1),
    DEGRADED: steady(0),
    TIER: steady(1),
    responses(200): rising(100),
    'vllm:request_success_total{finished_reason="stop"}': rising(100),
    f'{FIRST_TOKEN}{{le="25"}}': rising(100),
    f'{FIRST_TOKEN}{{le="60"}}': rising(100),
    f'{FIRST_TOKEN}{{le="+Inf"}}': rising(100),
}

# The alert, what fires it, and something close that must not. None removes a series.
CASES = [
    ("HostlerDeploymentDown", {READY: steady(0)}, {READY: steady(0), CURRENT: None}),
    ("HostlerDeploymentDown", {READY: lately(2, 0, 7)}, {READY: steady(0), DESIRED: steady(0)}),
    ("HostlerReplicasMissing", {READY: steady(1)}, {READY: lately(2, 1, 20)}),
    ("HostlerDeploymentDegraded", {DEGRADED: steady(1)}, {DEGRADED: lately(0, 1, 3)}),
    ("HostlerRevisionRejected", {FAILED: steady(1), DEGRADED: steady(1)}, {}),
    ("HostlerRolloutStuck", {PROGRESSING: steady(1)}, {PROGRESSING: lately(0, 1, 100)}),
    ("HostlerEngineRestarting", {RESTARTS: lately(0, 1, 5)}, {RESTARTS: lately(3, 0, 5)}),
    (
        "HostlerDeviceOutOfMemory",
        {"hostler_ooms_total{}": lately(0, 1, 5)},
        {"hostler_ooms_total{}": lately(0, 1, 40)},
    ),
    (
        "HostlerPreemptionStorm",
        {"vllm:num_preemptions_total{}": rising(25)},
        {"vllm:num_preemptions_total{}": rising(15)},
    ),
    (
        "HostlerRequestsFailing",
        {responses(503): rising(6)},
        {responses(503): rising(4), responses(400): rising(50)},
    ),
    ("HostlerRequestsFailing", {ERRORS: rising(6)}, {ERRORS: rising(4)}),
    ("HostlerQueueFull", {responses(429): rising(1)}, {responses(429): lately(0, 500, 3)}),
    (
        "HostlerSlowFirstToken",
        {f'{FIRST_TOKEN}{{le="25"}}': rising(20)},
        {f'{FIRST_TOKEN}{{le="25"}}': rising(60)},
    ),
    ("HostlerCacheTierOff", {TIER: steady(0)}, {TIER: lately(1, 0, 10)}),
    ("HostlerCacheEntriesDamaged", {REJECTED: rising(1)}, {REJECTED: lately(0, 2, 5)}),
    (
        "HostlerCompilingAfterWarmUp",
        {"hostler_compilations_after_warmup_total{}": lately(0, 1, 5)},
        {"hostler_compilations_after_warmup_total{}": steady(0)},
    ),
    ("HostlerOperatorDown", {f"{OPERATOR_INFO}{{}}": None}, {f"{OPERATOR_INFO}{{}}": f"1+0x{MINUTES - 8}"}),
]


def scenario(name, changes, firing, labels=OURS):
    series = [
        {"series": selector.replace("{", f"{{{labels},"), "values": values}
        for selector, values in (HEALTHY | changes).items()
        if values
    ]
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing]
    # The summary must find a value for each label that it names.
    named = {label for alert in firing for label in re.findall(r"\$labels\.(\w+)", str(alerts()[alert]))}
    selector = ",".join(['alertstate="firing"', *(f'{label}!=""' for label in named)])
    checks = [
        {
            "expr": f"count by (alertname) (ALERTS{{{each}}})",
            "eval_time": f"{MINUTES}m",
            "exp_samples": expected,
        }
        for each in ('alertstate="firing"', selector)
    ]
    return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": checks}


@pytest.mark.slow
def test_promtool_fires_every_alert_and_only_when_it_should(tmp_path):
    assert {alert for alert, _, _ in CASES} == alerts().keys()
    tests = [scenario(alert, fault, [alert]) for alert, fault, _ in CASES]
    another_fault = {FAILED.replace("EngineHung", "QualificationFailed"): steady(1), DEGRADED: steady(1)}
    both = scenario(
        "a fault beside a rejection", another_fault, ["HostlerDeploymentDegraded", "HostlerRevisionRejected"]
    )
    tests.append(both | {"promql_expr_test": both["promql_expr_test"][:1]})
    tests += [scenario(f"not {alert}", near_miss, []) for alert, _, near_miss in CASES]
    vllm_faults = {
        name: values for _, fault, _ in CASES for name, values in fault.items() if name.startswith("vllm:")
    }
    tests.append(scenario("a pod of vLLM itself", vllm_faults, [], labels='namespace="ns"'))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS_FILE)], "tests": tests}))
    done = subprocess.run(
        [*program("promtool"), "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_alerts_and_dashboards_name_only_metrics_that_exist():
    exported = {OPERATOR_INFO, *(metric.exported for metric in (*Metric, *OperatorMetric))}
    exported |= {f"{metric.exported}_bucket" for metric in Metric if metric.kind == "histogram"}
    for query in [
        *(rule["expr"] for rule in alerts().values()),
        *(target["expr"] for _, target in targets()),
    ]:
        names = set(re.findall(r"(?:vllm:|hostler_)\w+", query)) - {"hostler_dev_deployment"}
        assert names
        assert names <= exported, query


def test_each_alert_links_to_its_own_section_and_is_listed():
    troubleshooting, monitoring = (
        (CHECKOUT / f"docs/{page}.md").read_text() for page in ("troubleshooting", "monitoring")
    )
    for name, rule in alerts().items():
        assert rule["annotations"]["runbook_url"] == f"docs/troubleshooting.md#{name.lower()}"
        assert f"\n### {name}\n" in troubleshooting
        assert f"[`{name}`](troubleshooting.md#{name.lower()}) | {rule['labels']['severity']} |" in monitoring
