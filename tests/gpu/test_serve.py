# SPDX-License-Identifier: Apache-2.0
"""`hostler serve` on real weights, as a user starts it."""

import json

import pytest

from tests.support.miniature import BOUNDS, family_model
from tests.support.models import smollm2
from tests.support.serving import serving

pytestmark = pytest.mark.gpu


@pytest.fixture
def client(tmp_path):
    spec = {"model": {"source": smollm2().as_uri()}, "kvCache": {"blocks": 1024}}
    with serving("smol", spec, tmp_path) as http:
        yield http


def test_smollm2_streams_a_right_answer_through_our_kernels_and_graphs(client):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "smol", "messages": question, "temperature": 0, "max_tokens": 60, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=request) as response:
        events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    answer = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    report = client.get("/hostler/report").json()
    print(report["device"], report["graphSizes"], repr(answer))
    assert answer.startswith("The capital of France is Paris.")
    assert "reference" not in {route["route"] for route in report["routes"]}
    assert report["graphSizes"][-1] == report["capacity"]["maxSequences"]
    assert report["speculation"] == "NGram with a depth of 31, by default"
    check_drafts_ran_within_the_budget(client, report)


def test_a_draft_layer_serves_by_default_and_passes_the_gates(tmp_path):
    (tmp_path / "model").mkdir()
    source = family_model("glm4_moe", tmp_path / "model").as_uri()
    spec = {"model": {"source": source}, "kvCache": {"blocks": 256}, "qualification": BOUNDS}
    spec["engine"] = {"dtype": "float32"}  # The gates then allow drafts almost no difference.
    with serving("mini", spec, tmp_path) as client:
        request = {"model": "mini", "prompt": "one two " * 9, "max_tokens": 99, "ignore_eos": True}
        assert client.post("/v1/completions", json=request).json()["usage"]["completion_tokens"] == 99
        report = client.get("/hostler/report").json()
        assert (report["speculation"], report["fallbacks"]) == ("MTP with a depth of 31, by default", {})
        check_drafts_ran_within_the_budget(client, report)


def check_drafts_ran_within_the_budget(client, report):
    """The consistency gate has asked for drafts, whatever the steps' timing."""
    samples = dict(
        line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines() if line[:1] not in "#"
    )
    metrics = {name.partition("{")[0]: float(value) for name, value in samples.items()}
    assert metrics["vllm:spec_decode_num_drafts_total"] > 0
    assert metrics["hostler_compilations_after_warmup_total"] == 0
    assert 0 < metrics["hostler_device_memory_peak_bytes"] <= report["budget"]["total"]
