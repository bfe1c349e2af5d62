# SPDX-License-Identifier: Apache-2.0
"""A real Prometheus finds the pods by the chart's annotations, and answers the dashboards' queries."""

import math
import re

import pytest

from hack.testcluster import layout
from tests.support.cluster import eventually
from tests.support.monitoring import alerts, annotated_pods, as_grafana_sends, dashboards, prometheus, targets


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("prometheus"), annotated_pods(layout.KUBECONFIG)) as server:
        yield server


@pytest.fixture(scope="module")
def model(namespace, server):
    tiers = {"blockSize": 16, "blocks": 64, "dram": {"size": "64Mi"}, "nvme": {"size": "64Mi"}}
    model = namespace.deploy("watched", kvCache=tiers)
    model.wait_until_settled()
    eventually(lambda: server.now(f'hostler_engine_ready{{namespace="{namespace.name}"}} == 1'))
    yield model
    model.delete()


def test_every_query_of_the_dashboards_returns_data(server, model):
    def has_data(target):
        query = as_grafana_sends(target["expr"], model.namespace.name, model.name)
        found = [
            series
            for series in server.so_far(query)
            if any(math.isfinite(float(v)) for _, v in series["values"])
        ]
        legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        return found and all(legend <= series["metric"].keys() for series in found)

    def check():
        model.ask()
        assert [name for name, target in targets() if not has_data(target)] == []
        return True

    eventually(check, seconds=90)
    hits = dict(targets())["deployment/Prefix hits by tier/A"]["expr"]
    query = as_grafana_sends(hits, model.namespace.name, model.name)
    eventually(lambda: model.ask() and 0 < float(server.now(query)[0]["value"][1]) < 1, seconds=60)


def test_the_dashboards_menus_offer_the_deployment(server, model):
    menus = [
        menu
        for board in dashboards().values()
        for menu in board["templating"]["list"]
        if menu["type"] == "query"
    ]
    assert len(menus) == 3
    for menu in menus:
        query = as_grafana_sends(menu["query"], model.namespace.name, model.name)
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        offered = server.get(f"label/{label}/values", **{"match[]": series})
        assert {"namespace": model.namespace.name, "deployment": model.name}[menu["name"]] in offered


def test_a_real_crash_fires_its_alert_and_health_fires_none(server, model):
    def summaries():
        firing = [alert for alert in server.get("alerts")["alerts"] if alert["state"] == "firing"]
        return [
            a["annotations"]["summary"]
            for a in firing
            if a["labels"].get("namespace") == model.namespace.name
        ]

    (group,) = server.get("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(alerts(), "ok")
    assert summaries() == []
    assert server.now("hostler_operator_info")
    model.kill_engine()
    expected = f"An engine of {model.namespace.name}/watched was restarted, with the cause crash."
    assert eventually(summaries) == [expected]
