# SPDX-License-Identifier: Apache-2.0
import json
import subprocess

import pytest
import yaml

from hack.generated import CHART
from hostler_api.defaults import Defaults
from hostler_api.metrics import DEPLOYMENT_LABELS
from hostler_operator.resources.rendering import render_objects
from tests.support.deployments import CHECKOUT, deployment
from tests.support.monitoring import alerts, dashboards

CRDS = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]


def render(*flags, **values):
    """The objects, by kind and name."""
    command = [CHECKOUT / "hack/helm", "template", "hostler", CHART, "-n", "ops", "-f", "-", *flags]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return {
        f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(done.stdout) if item
    }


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
    assert monitors[1]["spec"]["podTargetLabels"][0].replace(".", "_").replace("/", "_") in DEPLOYMENT_LABELS
    assert objects["PrometheusRule/hostler"]["spec"]["groups"][0]["rules"] == list(alerts().values())


def test_alerts_can_be_dropped_by_name_and_link_to_ones_own_copy_of_the_page():
    settings = {"disable": ["HostlerOperatorDown"], "runbookUrl": "https://wiki.example.com/hostler"}
    rules = render(*CRDS, monitoring={"alerts": settings})["PrometheusRule/hostler"]["spec"]["groups"][0][
        "rules"
    ]
    assert {rule["alert"] for rule in rules} == alerts().keys() - {"HostlerOperatorDown"}
    assert rules[0]["annotations"]["runbook_url"] == "https://wiki.example.com/hostler#hostlerdeploymentdown"
    with pytest.raises(ValueError, match="there is no alert OperatorDown"):
        render(monitoring={"alerts": {"disable": ["OperatorDown"]}})


def test_the_sidecar_gets_the_same_dashboards_that_one_imports_by_hand():
    config_map = render(monitoring={"dashboards": {"namespace": "grafana"}})["ConfigMap/hostler-dashboards"]
    assert (config_map["metadata"]["namespace"], config_map["metadata"]["labels"]["grafana_dashboard"]) == (
        "grafana",
        "1",
    )
    shipped = {name: json.loads(text) for name, text in config_map["data"].items()}
    assert shipped == {f"hostler-{name}.json": dashboard for name, dashboard in dashboards().items()}
    assert len(shipped) == 2


def test_all_of_it_can_be_turned_off():
    off = {"scrape": "None", "alerts": {"enabled": False}, "dashboards": {"enabled": False}}
    text = json.dumps(render(*CRDS, monitoring=off))
    traces = ("monitoring.coreos.com", "prometheus.io/scrape", "prometheus.io/port", "grafana")
    assert not [word for word in traces if word in text]
