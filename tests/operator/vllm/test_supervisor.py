# SPDX-License-Identifier: Apache-2.0
"""The real supervisor and guard, around a stand-in for vLLM."""

import contextlib
import json
import os
from importlib import metadata

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hostler_api.api_keys import (
    CHALLENGE_HEADER,
    POLICY_HEADER,
    POLICY_VARIABLE,
    PROOF_HEADER,
    key_digest,
    replica_proof,
)
from hostler_api.metrics import QUALIFICATION_HEADER, Metric
from hostler_api.reasons import Reason
from hostler_operator.health.engine_metrics import parse_metrics
from hostler_operator.health.traffic import parse_traffic
from hostler_operator.vllm.hostler_vllm.child import CAUSES
from hostler_operator.vllm.hostler_vllm.disk import disk_adapter
from tests.support.vllm_pod import KEY, vllm_pod
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
NO_DRAIN_DELAY = {"drainDelay": "0s"}


def await_ready(http):
    eventually(lambda: http.get("/ready").is_success, seconds=120)


def complete(http, prompt="a", tokens=1):
    with contextlib.suppress(httpx.TransportError):
        return http.post("/v1/completions", json={"prompt": prompt, "max_tokens": tokens}).text


def restarts(http):
    values = parse_metrics(http.get("/metrics").text)
    return {cause: count for (metric, cause), count in values.items() if metric is Metric.RESTARTS and count}


def termination_report(process, folder):
    assert process.wait(60) == 1
    return json.loads((folder / "end").read_text())


def test_every_route_needs_a_key_keys_rotate_and_arguments_stay_text(tmp_path):
    words = ["--chat-template", "$(HOME) `id`; 'a b'"]
    with vllm_pod(tmp_path, server=NO_DRAIN_DELAY, vllm={"args": words}) as (_, http):
        await_ready(http)
        assert http.get("/arguments").json()[-3:-1] == words
        (tmp_path / "keys").write_text("second\r\n\n")
        assert [http.get(path).status_code for path in ("/arguments", "/absent", "/health")] == [
            401,
            401,
            200,
        ]
        assert http.get("/arguments", headers={"x-api-key": "second"}).is_success
        (tmp_path / "keys").unlink()
        assert http.get("/arguments", headers={"x-api-key": KEY}).status_code == 401


def test_the_guard_follows_the_operators_policy_and_gives_each_key_its_own_salt(tmp_path, monkeypatch):
    digests = [key_digest(key, "s") for key in (b"one", b"two words")]
    policy = {"id": "apart", "salt": "s", "digests": digests, "token": "t"}
    (tmp_path / "policy").write_text(json.dumps(policy))
    monkeypatch.setenv(POLICY_VARIABLE, str(tmp_path / "policy"))
    with vllm_pod(tmp_path, server=NO_DRAIN_DELAY) as (_, http):

        def salt_of(key, **fields):
            body = {"prompt": "echo", "text": "é" * 200_000, **fields}
            answer = http.post("/v1/completions", json=body, headers={"x-api-key": key}).json()
            assert answer["text"] == body["text"]
            return answer.get("cache_salt")

        await_ready(http)
        assert http.get("/ready").headers[POLICY_HEADER] == "apart"
        proof = http.get("/ready", headers={CHALLENGE_HEADER: "c"}).headers[PROOF_HEADER]
        assert proof == replica_proof("t", "c", "127.0.0.1", http.base_url.port)
        assert http.get("/arguments").status_code == 401
        first = salt_of("one")
        salts = [first, salt_of("one", cache_salt="a"), salt_of("two words", cache_salt=first)]
        assert len({None, salt_of("two words"), *salts}) == 5 and salt_of("one") == first
        (tmp_path / "policy").write_text(json.dumps(policy | {"sharePrefixCache": True}))
        assert (salt_of("one"), salt_of("two words", cache_salt="a")) == (None, "a")


def test_responses_are_counted_by_status_and_those_to_the_gates_apart(tmp_path):
    with vllm_pod(tmp_path, server=NO_DRAIN_DELAY) as (_, http):
        await_ready(http)
        for path in ("/arguments", "/arguments", "/health"):
            http.get(path)
        http.get("/arguments", headers={QUALIFICATION_HEADER: "1"})
        (tmp_path / "keys").write_text("another")
        http.get("/arguments")
        text = http.get("/metrics").text
    assert parse_traffic(text)[Metric.RESPONSES.exported, "all"] == 2  # What a rollout's pause compares.
    counts = {
        (sample.name, sample.labels["status"]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if "status" in sample.labels and sample.value
    }
    assert counts == {
        (Metric.RESPONSES.exported, "200"): 2,
        (Metric.RESPONSES.exported, "401"): 1,
        (Metric.QUALIFICATION_RESPONSES.exported, "200"): 1,
    }


def test_it_restarts_within_the_policy_and_then_gives_up_with_the_cause(tmp_path):
    policy = {"maxRestarts": 2, "backoff": "0s", "hangTimeout": "2s"}
    with vllm_pod(tmp_path, server=NO_DRAIN_DELAY, restartPolicy=policy) as (process, http):
        await_ready(http)
        assert complete(http, tokens=35) == "." * 35  # Slow is not hung.
        complete(http, "hang")
        eventually(lambda: restarts(http) == {"hang": 1}, seconds=60)
        assert complete(http, tokens=15) == "." * 15
        complete(http, "die torch.OutOfMemoryError: CUDA out of memory.")
        eventually(lambda: restarts(http) == {"hang": 1, "oom": 1}, seconds=60)
        assert complete(http, tokens=15) == "." * 15
        complete(http, "die KeyError: 'https://user:secret@host/a'")
        report = termination_report(process, tmp_path)
    assert report["reason"] == "EngineCrashed"
    assert report["message"] == "vLLM exited with status 1: die KeyError: 'https://host/a'"


def test_sigterm_lets_a_stream_finish(tmp_path):
    with vllm_pod(tmp_path, server=NO_DRAIN_DELAY) as (process, http):
        await_ready(http)
        assert complete(http, tokens=10) == "." * 10
        with http.stream("POST", "/v1/completions", json={"prompt": "a", "max_tokens": 40}) as stream:
            process.terminate()
            eventually(lambda: http.get("/ready").json()["status"] == "Draining", seconds=3)
            assert http.get("/arguments").headers["connection"] == "close"
            assert stream.read() == b"." * 40
        assert process.wait(30) == 0


def test_a_failed_start_is_not_repeated_and_names_its_first_cause(tmp_path):
    words = "ValueError: No available memory for the cache blocks."
    with vllm_pod(tmp_path, vllm={"args": [f"--die-saying={words}"]}) as (process, _):
        report = termination_report(process, tmp_path)
    assert (report["reason"], report["message"]) == ("InsufficientMemory", f"vLLM: {words}")
    assert {reason for reason, _ in CAUSES} <= set(Reason)


def test_the_real_lmcache_starts_on_the_rendered_settings(tmp_path):
    tiers = {"dram": {"size": "128Mi"}, "nvme": {"size": "1Gi"}}
    with vllm_pod(tmp_path, server=NO_DRAIN_DELAY, kvCache=tiers) as (process, http):
        eventually(lambda: process.poll() is not None or http.get("/ready").is_success)
        assert any("LMCacheMPConnector" in word for word in http.get("/arguments").json())
        assert (tmp_path / "nvme/lmcache/revision").is_dir()


def test_a_connector_that_does_not_match_vllm_is_refused_by_name(tmp_path):
    """LMCache's real connector is imported, and the stand-in lacks what it needs, as vLLM 0.36 does."""
    mismatched = {"args": ["--first-import=lmcache.integration.vllm.lmcache_mp_connector"]}
    with vllm_pod(tmp_path, vllm=mismatched) as (process, _):
        report = termination_report(process, tmp_path)
    assert report["reason"] == "InvalidConfig"
    assert report["message"].startswith("kvCache.dram and kvCache.nvme cannot work in this image")
    assert f"lmcache {metadata.version('lmcache')}." in report["message"]
    assert report["message"].endswith("No module named 'vllm.config'")


def test_old_files_count_against_the_disk_tier_and_another_revisions_go(tmp_path):
    for age, name in enumerate(["ours/cut.tmp", "ours/new.data", "ours/old.data", "other/any.data"]):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(400))
        os.utime(path, (0, 100 - age))
    adapter = json.loads(disk_adapter(tmp_path / "ours", 1000).partition("=")[2])
    assert [path.name for path in tmp_path.rglob("*.*")] == ["new.data"]
    assert adapter["max_capacity_gb"] * 2**30 == 600
