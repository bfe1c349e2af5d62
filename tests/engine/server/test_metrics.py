# SPDX-License-Identifier: Apache-2.0
import asyncio
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from hostler_api.api_keys import TOKEN_VARIABLE, sign
from hostler_api.metrics import ALL_DRAFTS, COMMON_LABELS, QUALIFICATION_HEADER, Metric
from hostler_api.reports import LinkReport
from hostler_engine.protocol.messages import Stats, TierStats, Update
from hostler_engine.server.engine_client import Phase
from hostler_operator.qualify.gates.audit import audit
from hostler_operator.qualify.transport import Endpoint, FaultError, Transport
from tests.support.chat_models import chat_model
from tests.support.engine_process import sample
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import eventually

STATS = Stats(
    waiting=5, deferred=2, ooms=3, compilations=4, peak_memory=800, tiers={"nvme": TierStats(rejected=6)}
)


@pytest.fixture
def server(tmp_path):
    with ScriptedServer(chat_model(tmp_path)) as server:
        server.say("the weather", "the")
        server.http.post("/v1/completions", json={"prompt": [3, 4, 5, 6], "n": 2, "max_tokens": 2})
        server.on_loop(server.state.engine.deliver, Update([], STATS))
        yield server


def test_every_metric_is_exported_with_its_labels_and_documented(server):
    link = LinkReport(ranks=(0, 1), bandwidth=3e9, latency=1e-5, peer_access=True, problem="Reseat it.")
    of_two_ranks = server.state.engine.report.model_copy(update={"links": [link], "peer_level": "SYS"})
    server.state.engine.metrics.core_started(of_two_ranks)
    server.state.engine.metrics.loaded_percent = 42  # That gauge has a sample only during a load.
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    for metric in Metric:
        [family] = [family for family in families if family.name == metric.exported.removesuffix("_total")]
        assert family.type == metric.kind
        if "gpu" not in metric.labels:  # test_gpu_metrics.py has those.
            assert family.samples[0].labels.keys() - {"le"} == {*COMMON_LABELS, *metric.labels}
    page = (Path(__file__).parents[3] / "docs/guides/monitoring.md").read_text()
    section = page.partition("\n## Metrics\n")[2]
    documented = re.findall(r"^\| `((?:vllm:|hostler_)\w+)`", section, re.MULTILINE)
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


def users_figures(server):
    apart = {Metric.RESPONSES, Metric.FINISHED, *(metric for metric in Metric if metric.kind == "histogram")}
    names = tuple(metric.exported for metric in apart)
    return [line for line in server.http.get("/metrics").text.splitlines() if line.startswith(names)]


def test_the_gates_traffic_is_counted_apart_and_their_audit_still_sees_it_fail(server):
    async def examine():
        client = Transport(Endpoint(server.url), timeout=60)
        await client.json("/v1/completions", {"prompt": [3, 4, 5]})
        with pytest.raises(FaultError):
            await client.json("/v1/completions", {"prompt": [3, 4, 5]})
        outcome = await audit(client, {})
        await client.close()
        return outcome

    before = users_figures(server)
    server.say("the weather")
    server.say([], then="error")
    assert asyncio.run(examine()).detail == "failed requests of the gates: 1"
    assert users_figures(server) == before
    for status in ("200", "500"):
        assert sample(server.http, "hostler_qualification_responses_total", status=status) == 1
    assert sample(server.http, "hostler_qualification_sequences_total") == 2
    assert sample(server.http, "vllm:prompt_tokens_total") == 8 + 3


def test_a_client_that_imitates_the_gates_needs_its_key_and_is_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTLER_API_KEY", "secret")
    with ScriptedServer(chat_model(tmp_path)) as server:
        body = {"prompt": [3, 4], "seed": 1}
        key = {"x-api-key": "secret"}
        mark = {QUALIFICATION_HEADER: "true"}
        answers = [server.http.post("/v1/completions", json=body, headers=h) for h in (mark, key, key | mark)]
        assert [answer.status_code for answer in answers] == [401, 200, 200]
        plain, marked = (replace(submit, id=0) for submit in server.submits)
        assert marked == replace(plain, wants_no_drafts=True) != plain  # which slows nobody else
        assert sample(server.http, "hostler_qualification_responses_total") == 2


@pytest.mark.parametrize("token", ["secret", ""])
def test_only_a_signature_with_the_servers_token_gets_all_drafts(tmp_path, monkeypatch, token):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    with ScriptedServer(chat_model(tmp_path)) as server:

        def ask(signature):
            mark = {QUALIFICATION_HEADER: f"{ALL_DRAFTS} {signature}".strip().encode()}
            return server.http.post("/v1/completions", json={"prompt": [3, 4]}, headers=mark)

        for signature in ("", "secret", "é", sign("", ALL_DRAFTS), sign("another", ALL_DRAFTS)):
            assert ask(signature).json()["error"]["code"] == "gates_only"
        assert ask(sign("secret", ALL_DRAFTS)).status_code == (200 if token else 400)
        assert [submit.wants_all_drafts for submit in server.submits] == ([True] if token else [])


@pytest.mark.parametrize("status", ["401", "429", "500", "503"])
def test_an_error_is_counted_from_zero_so_that_its_first_burst_has_a_rate(server, status):
    assert sample(server.http, "hostler_http_responses_total", status=status) == 0


def test_across_a_restart_counters_go_on_and_gauges_do_not(server):
    engine = server.state.engine
    server.on_loop(engine.detach, Phase.RESTARTING, "it crashed")
    names = ["hostler_engine_ready", "vllm:num_requests_waiting", "hostler_ooms_total"]
    assert [sample(server.http, name) for name in names] == [0, 0, 3]
    server.on_loop(engine.detach, Phase.STARTING, "it loads")
    server.on_loop(engine.attach, print, engine.report)
    server.on_loop(engine.deliver, Update([], STATS))
    assert [sample(server.http, name) for name in names] == [1, 5, 6]
    assert sample(server.http, "hostler_cache_tier_rejected_total") == 12


def test_only_a_users_post_restarts_the_idle_clock(server):
    def idle():
        return sample(server.http, Metric.IDLE.exported)

    body = {"prompt": [3, 4], "max_tokens": 1}
    server.state.engine.metrics._last_use_time -= 1000
    server.http.post("/v1/completions", json=body, headers={"x-hostler-qualification": "true"})
    server.http.get("/v1/models").raise_for_status()
    assert idle() > 1000
    server.say("the", then="hang")
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True, "max_tokens": 9}):
        assert idle() == 0
    assert 0 < eventually(idle) < 1000
