# SPDX-License-Identifier: Apache-2.0
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hostler_api.metrics import COMMON_LABELS, Metric
from hostler_engine.protocol.messages import Stats, TierStats, Update
from hostler_engine.server.engine import Phase
from tests.support.chat_models import chat_model
from tests.support.engine_process import sample
from tests.support.scripted_server import ScriptedServer

STATS = Stats(
    waiting=5, deferred=2, ooms=3, compilations=4, peak_memory=800, tiers={"nvme": TierStats(rejected=6)}
)


@pytest.fixture
def server(tmp_path):
    with ScriptedServer(chat_model(tmp_path)) as server:
        server.say("the weather", "the")
        server.http.post("/v1/completions", json={"prompt": [3, 4, 5, 6], "n": 2, "max_tokens": 2})
        server.on_loop(server.service.engine.deliver, Update([], STATS))
        yield server


def test_every_metric_is_exported_with_its_labels_and_documented(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    for metric in Metric:
        [family] = [family for family in families if family.name == metric.exported.removesuffix("_total")]
        assert family.type == metric.kind
        assert family.samples[0].labels.keys() - {"le"} == {*COMMON_LABELS, *metric.labels}
    page = (Path(__file__).parents[3] / "docs/metrics.md").read_text()
    documented = re.findall(r"^\| `((?:vllm:|hostler_)\w+)`", page, re.MULTILINE)
    assert sorted(documented) == sorted(metric.exported for metric in Metric)


def test_the_figures_follow_the_traffic_and_the_core(server):
    for name, labels, expected in [
        ("vllm:prompt_tokens_total", {"model_name": "model"}, 8),
        ("vllm:generation_tokens_total", {}, 4),
        ("vllm:request_success_total", {"finished_reason": "length"}, 1),
        ("vllm:request_success_total", {"finished_reason": "stop"}, 1),
        ("vllm:time_to_first_token_seconds_count", {}, 2),
        ("vllm:inter_token_latency_seconds_count", {}, 2),
        ("vllm:num_requests_waiting_by_reason", {"reason": "capacity"}, 3),
        ("hostler_compilations_after_warmup_total", {}, 4),
        ("hostler_device_memory_peak_bytes", {}, 800),
        ("hostler_device_memory_budget_bytes", {}, 900),
        ("hostler_cache_tier_rejected_total", {"tier": "nvme"}, 6),
        ("hostler_route_info", {"operator": "linear", "route": "reference"}, 1),
        ("hostler_http_responses_total", {"path": "/v1/completions", "status": "200"}, 1),
    ]:
        assert sample(server.http, name, **labels) == expected, name


def test_across_a_restart_counters_go_on_and_gauges_do_not(server):
    engine = server.service.engine
    server.on_loop(engine.detach, Phase.RESTARTING, "it crashed")
    names = ["hostler_engine_ready", "vllm:num_requests_waiting", "hostler_ooms_total"]
    assert [sample(server.http, name) for name in names] == [0, 0, 3]
    server.on_loop(engine.detach, Phase.STARTING, "it loads")
    server.on_loop(engine.attach, print, engine.report)
    server.on_loop(engine.deliver, Update([], STATS))
    assert [sample(server.http, name) for name in names] == [1, 5, 6]
    assert sample(server.http, "hostler_cache_tier_rejected_total") == 12
