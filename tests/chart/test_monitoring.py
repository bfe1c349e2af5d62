# SPDX-License-Identifier: Apache-2.0
import json

import pytest
import yaml

from hostler_api.defaults import Defaults
from hostler_api.gateway import GatewaySpec
from hostler_api.metrics import DEPLOYMENT_LABELS
from hostler_operator.resources.gateway import GatewayOwner, gateway_deployment
from hostler_operator.resources.rendering import render_objects
from tests.support.deployments import deployment
from tests.support.monitoring import CRDS, alerts, chart_rules, dashboards, render


def pods(objects):
    """The operator's pod, and an engine's as that operator would make it."""
    defaults = Defaults.model_validate(yaml.safe_load(objects["ConfigMap/hostler"]["data"]["defaults.yaml"]))
    (replica,) = [
        item for item in render_objects(deployment(), defaults, "ns") if item["kind"] == "StatefulSet"
    ]
    return objects["Deployment/hostler"]["spec"]["template"], replica["spec"]["template"]


def ports(pod):
    return {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}


def test_without_the_crds_pods_are_annotated():
    objects = render(defaults={"pod": {"annotations": {"team": "a"}}})
    assert not [name for name in objects if name.startswith(("PodMonitor", "PrometheusRule"))]
    operator, engine = pods(objects)
    for pod, port in [(operator, "metrics"), (engine, "http")]:
        annotations = pod["metadata"]["annotations"]
        assert annotations["prometheus.io/scrape"] == "true"
        assert annotations["prometheus.io/port"] == str(ports(pod)[port])
    assert engine["metadata"]["annotations"]["team"] == "a"


def test_with_the_crds_monitors_select_the_real_pods_and_nothing_is_scraped_twice():
    objects = render(*CRDS, namespaces=["a"], monitoring={"labels": {"release": "stack"}})
    monitors = objects["PodMonitor/hostler"], objects["PodMonitor/hostler-engines"]
    for pod, monitor in zip(pods(objects), monitors, strict=True):
        assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports(pod)
        assert set(monitor["spec"].get("podTargetLabels", [])) <= pod["metadata"]["labels"].keys()
        assert monitor["metadata"]["labels"]["release"] == "stack"
        assert "prometheus.io/scrape" not in pod["metadata"].get("annotations", {})
    assert monitors[1]["spec"]["namespaceSelector"] == {"matchNames": ["a"]}
    assert objects["PodMonitor/hostler-gateways"]["spec"]["namespaceSelector"] == {"matchNames": ["a"]}
    assert monitors[1]["spec"]["podTargetLabels"][0].replace(".", "_").replace("/", "_") in DEPLOYMENT_LABELS
    assert objects["PrometheusRule/hostler"]["spec"]["groups"][0]["rules"] == list(alerts().values())


def test_a_gateways_pods_are_scraped_on_their_admin_port_either_way():
    owner = GatewayOwner("llm", "a", "its-uid")

    def gateway_pod(objects):
        defaults = Defaults.model_validate(
            yaml.safe_load(objects["ConfigMap/hostler"]["data"]["defaults.yaml"])
        )
        return gateway_deployment(owner, GatewaySpec(), [], defaults)["spec"]["template"]

    pod = gateway_pod(render())
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(ports(pod)["admin"])
    assert pod["metadata"]["annotations"]["prometheus.io/path"] == f"/{owner.token}/metrics"
    objects = render(*CRDS)
    pod, monitor = gateway_pod(objects), objects["PodMonitor/hostler-gateways"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert set(monitor["podTargetLabels"]) <= pod["metadata"]["labels"].keys()
    assert monitor["podMetricsEndpoints"][0]["port"] in ports(pod)
    assert pod["metadata"]["annotations"] == {"hostler.dev/metrics-path": f"/{owner.token}/metrics"}


def test_alerts_can_be_dropped_or_changed_by_name():
    changes = {"HostlerQueueFull": {"severity": "critical", "for": "1m"}}
    rules = {rule["alert"]: rule for rule in chart_rules(disable=["HostlerOperatorDown"], rules=changes)}
    expected = alerts()
    del expected["HostlerOperatorDown"]
    expected["HostlerQueueFull"] |= {"for": "1m", "labels": {"severity": "critical"}}
    assert rules == expected


def test_a_threshold_can_be_given_on_the_command_line():
    rule = "monitoring.alerts.rules.HostlerQueueFull"
    objects = render(*CRDS, f"--set={rule}.threshold=0.25,{rule}.for=1h30m")
    rules = {rule["alert"]: rule for rule in objects["PrometheusRule/hostler"]["spec"]["groups"][0]["rules"]}
    assert "> 0.25 #" in rules["HostlerQueueFull"]["expr"]
    assert rules["HostlerQueueFull"]["for"] == "1h30m"


def test_values_that_an_upgrade_reuses_give_the_default_rules_and_links():
    assert chart_rules(rules=None, runbookUrl="docs/troubleshooting.md") == list(alerts().values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disable": ["OperatorDown"]}, "there is no alert OperatorDown"),
        ({"rules": {"QueueFull": {"for": "1m"}}}, "there is no alert QueueFull"),
        (
            {"rules": {"HostlerOperatorDown": {"threshold": 1}}},
            "HostlerOperatorDown: this alert has no threshold",
        ),
        ({"rules": {"HostlerQueueFull": {"threshold": "1 or up"}}}, "threshold"),
        ({"rules": {"HostlerQueueFull": {"threshold": -1}}}, "threshold"),
        ({"rules": {"HostlerQueueFull": {"for": "soon"}}}, "HostlerQueueFull.for"),
        ({"rules": {"HostlerQueueFull": {"limit": 1}}}, "limit"),
        ({"runbookUrl": "https://wiki.example.com/{{ query }}"}, "runbookUrl"),
    ],
)
def test_bad_settings_of_alerts_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        chart_rules(**settings)


def test_the_fleet_view_opens_with_what_users_feel():
    titles = [panel["title"] for panel in dashboards()["fleet"]["panels"] if panel["type"] != "row"]
    assert titles[:4] == ["Request rate", "Errors", "429s", "Unwell"]


def test_the_sidecar_gets_the_same_dashboards_that_one_imports_by_hand():
    config_map = render(monitoring={"dashboards": {"namespace": "grafana"}})["ConfigMap/hostler-dashboards"]
    assert (config_map["metadata"]["namespace"], config_map["metadata"]["labels"]["grafana_dashboard"]) == (
        "grafana",
        "1",
    )
    shipped = {name: json.loads(text) for name, text in config_map["data"].items()}
    assert shipped == {f"hostler-{name}.json": dashboard for name, dashboard in dashboards().items()}
    assert len(shipped) == 3


def test_all_of_it_can_be_turned_off():
    off = {"scrape": "None", "alerts": {"enabled": False}, "dashboards": {"enabled": False}}
    text = json.dumps(render(*CRDS, monitoring=off))
    traces = ("monitoring.coreos.com", "prometheus.io/scrape", "prometheus.io/port", "grafana")
    assert not [word for word in traces if word in text]
