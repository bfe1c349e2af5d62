# SPDX-License-Identifier: Apache-2.0
"""A real Prometheus scrapes a gateway, and answers the queries of its dashboard."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostler_api.metrics import GatewayMetric
from hostler_operator.resources.gateway import METRICS_PATH_ANNOTATION
from tests.support.deployments import CHECKOUT
from tests.support.gateway import ADMIN_TOKEN, backend
from tests.support.monitoring import CRDS, as_grafana_sends, dashboards, prometheus, render, targets
from tests.support.ports import free_port
from tests.support.waiting import eventually


def test_the_manual_lists_every_metric():
    page = (CHECKOUT / "docs/guides/monitoring.md").read_text()
    for metric in GatewayMetric:
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        assert f"| `{metric.exported}` | {metric.kind} | {labels} | {metric.meaning} |" in page


@pytest.mark.slow
def test_every_panel_has_data_and_a_keys_first_request_shows_under_its_name(start, engine_of, tmp_path):
    port = free_port()
    gateway = start(backend("sleeper", port, may_sleep=True), teams={"a": {}, "b": {}})
    discovered = "__meta_kubernetes_pod_annotation_" + re.sub(r"\W", "_", METRICS_PATH_ANNOTATION)
    scraped = {
        "targets": [f"127.0.0.1:{gateway.admin_port}"],
        "labels": {"namespace": "ns", "hostler_dev_gateway": "edge", discovered: f"/{ADMIN_TOKEN}/metrics"},
    }
    (endpoint,) = render(*CRDS)["PodMonitor/hostler-gateways"]["spec"]["podMetricsEndpoints"]
    rules = [
        {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
        for rule in endpoint["relabelings"]
    ]
    job = {
        "job_name": "gateway",
        "scrape_interval": "200ms",
        "static_configs": [scraped],
        "relabel_configs": rules,
    }
    with prometheus(tmp_path, job) as server, ThreadPoolExecutor() as threads:

        def sent(query):
            return as_grafana_sends(query, "ns", None, gateway="edge", key=".+")

        def drawn(target):
            found = server.now(sent(target["expr"]))
            points = [(series["metric"], float(series["value"][1])) for series in found]
            return [(labels, value) for labels, value in points if math.isfinite(value)]

        def has_data(target):
            legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            return (points := drawn(target)) and all(legend <= labels.keys() for labels, _ in points)

        eventually(lambda: server.now("up == 1"))
        asking = threads.submit(gateway.chat, "sleeper", "key-a")
        gateway.wait_until_held("sleeper")
        with engine_of("sleeper", port=port):
            prompt_tokens = asking.result().json()["usage"]["prompt_tokens"]
        panels = dict(targets("gateway"))
        eventually(lambda: all(map(has_data, panels.values())), seconds=30)

        by_key = {labels["key"]: value for labels, value in drawn(panels["gateway/Prompt tokens by key/A"])}
        assert by_key["a"] >= prompt_tokens and by_key["b"] == 0  # Prometheus extrapolates a young series.
        for menu in dashboards()["gateway"]["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", sent(menu["query"])).groups()
            offered = server.get(f"label/{label}/values", **{"match[]": series})
            assert {"namespace": "ns", "gateway": "edge", "key": "b"}[menu["name"]] in offered
