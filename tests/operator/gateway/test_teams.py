# SPDX-License-Identifier: Apache-2.0
"""Named keys: what each reaches, its limits, and its usage."""

import json
import socket
from itertools import pairwise
from types import SimpleNamespace

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler_api.gateway_config import ACTIVITY_PATH, METRICS_PATH
from hostler_api.metrics import GatewayMetric
from hostler_operator.router.usage import Meter, Usage
from tests.support.engine_process import EngineProcess
from tests.support.gateway import ADMIN_TOKEN, backend, soon
from tests.support.models import smollm2

HELLO = [{"role": "user", "content": "Hi"}]
TOKENS = (GatewayMetric.PROMPT_TOKENS, GatewayMetric.CACHED_TOKENS, GatewayMetric.OUTPUT_TOKENS)
# It reads as a usage wherever a request or an answer is repeated.
DECOY = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hi there, you", "logprobs": 1, "max_tokens": 500},
    "/v1/responses": {
        "input": "Hi",
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object", "default": DECOY}}],
        "tool_choice": "none",
    },
    "/v1/messages": {"messages": HELLO, "max_tokens": 500},
}


@pytest.fixture
def backends(small, locked):
    return backend("small", small.port), backend("locked", locked.port, auth=["key-a", "key-own"])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("hostler_operator.router.teams.time", clock)
    return clock


def usage(gateway, **labels):
    gateway.wait_until_idle()
    return tuple(gateway.metric(metric, **labels) for metric in TOKENS)


def endless(gateway, key):
    body = {"model": "small", "prompt": "Hi", "max_tokens": 500, "stream": True}
    return gateway.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": key})


def test_a_key_reaches_only_its_own_models(start, backends, small, locked):
    gateway = start(*backends, teams={"a": {}, "b": {}, "c": {"models": ["locked"]}})
    statuses = {
        key: [gateway.chat(name, key).status_code for name in ("small", "locked")]
        for key in ("key-a", "key-b", "key-c", "key-own", "a", None)
    }
    assert statuses == {
        "key-a": [200, 200],
        "key-b": [200, 404],  # It may use every model, but is not in this one's Secret.
        "key-c": [404, 404],
        "key-own": [401, 401],  # It is the model's key, but not the gateway's.
        "a": [401, 401],
        None: [401, 401],
    }
    assert (len(small.submits), len(locked.submits)) == (2, 1)
    assert [card.id for card in gateway.openai("key-b").models.list()] == ["small"]
    assert gateway.http.get("/v1/models").status_code == 401


def test_a_model_that_a_key_may_not_use_looks_like_one_that_does_not_exist(start, backends):
    gateway = start(*backends)
    assert gateway.chat("locked", "wrong").text == gateway.chat("absent", "wrong").text.replace(
        "absent", "locked"
    )
    assert gateway.http.get("/v1/models/locked").status_code == 404


def test_two_keys_in_one_request_do_not_add_up(start, backends, locked):
    gateway = start(*backends, teams={"b": {}})
    body = {"model": "locked", "prompt": "Hi"}
    for first, second in [("key-b", "key-own"), ("key-own", "key-b")]:
        headers = {"x-api-key": first, "authorization": f"Bearer {second}"}
        assert gateway.http.post("/v1/completions", json=body, headers=headers).status_code == 404
    assert locked.submits == []


@pytest.mark.parametrize("listed", [None, ["key-b"]])
def test_a_config_that_lags_behind_a_models_auth_does_not_open_it(start, locked, listed):
    gateway = start(backend("locked", locked.port, auth=listed), teams={"b": {}})
    assert (gateway.chat("locked", "key-b").status_code, locked.submits) == (401, [])


def test_an_open_model_is_not_told_the_key(start, locked):
    """This one would let the key in."""
    gateway = start(backend("locked", locked.port), teams={"a": {}})
    assert gateway.chat("locked", "key-a").status_code == 401
    with pytest.raises(anthropic.AuthenticationError):
        gateway.anthropic("key-a").messages.create(model="locked", messages=HELLO, max_tokens=1)


def test_a_second_model_field_leads_past_no_check(start, backends, locked):
    gateway = start(*backends, teams={"a": {"models": ["small"]}})
    body = '{"model": "small", "prompt": "Hi", "mod\\u0065l": "locked"}'
    answer = gateway.http.post("/v1/completions", content=body, headers={"x-api-key": "key-a"})
    assert (answer.status_code, locked.submits) == (404, [])


def test_keys_rotate_and_are_revoked_with_no_restart(start, backends):
    gateway = start(*backends, teams={"a": {}})
    (gateway.folder / "a").write_text("key-a\nkey-new\n")
    soon(lambda: gateway.chat("small", "key-new").status_code == 200)
    (gateway.folder / "a").unlink()
    soon(lambda: gateway.chat("small", "key-new").status_code == 401)
    assert [gateway.chat("small", key).status_code for key in ("key-a", None)] == [401, 401]


def test_an_empty_list_of_keys_lets_nobody_in(start, backends):
    assert start(*backends, teams={}).chat("small").status_code == 401


@pytest.mark.parametrize("path", BODIES)
def test_no_key_reaches_the_cache_entries_of_another(start, backends, small, path):
    gateway = start(*backends, teams={"a": {}, "b": {}})

    def salt_of(key, **fields):
        body = {"model": "small"} | BODIES[path] | fields
        assert gateway.http.post(path, json=body, headers={"x-api-key": key}).status_code == 200
        return small.submits[-1].cache_salt

    theirs = salt_of("key-a")
    assert salt_of("key-a") == theirs != salt_of("key-a", cache_salt="mine")
    tries = [salt_of("key-b", cache_salt=salt) for salt in (None, "", theirs, "key-a")]
    assert theirs not in tries and "" not in [theirs, *tries]


@pytest.mark.slow
def test_in_a_real_engine_a_key_hits_only_what_it_cached_itself(start, tmp_path):
    sizes = {"engine": {"maxModelLen": 256}, "kvCache": {"blockSize": 16, "blocks": 32}}
    with EngineProcess(tmp_path, f"file://{smollm2()}", **sizes) as engine:
        gateway = start(backend("model", engine.wait_ready().http.base_url.port), teams={"a": {}, "b": {}})
        answers = [gateway.chat("model", f"key-{name}", max_tokens=1).json() for name in "aab"]
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached == [0, 16, 0]
    assert [gateway.metric(GatewayMetric.CACHED_TOKENS, key=name) for name in "ab"] == [16, 0]


def test_a_model_that_shares_its_cache_gets_the_clients_own_salt(start, small):
    gateway = start(backend("small", small.port, share_prefix_cache=True), teams={"a": {}})
    gateway.chat("small", "key-a", cache_salt="ours")
    assert small.submits[0].cache_salt == "ours"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_usage_is_the_engines_own_and_goes_to_its_key_alone(start, backends, small, path, stream):
    gateway = start(*backends, teams={"a": {}, "b": {}})
    answer = small.encode(f"data: {json.dumps(DECOY, separators=(',', ':'))}\n\n")
    small.say(answer, per_step=3, cached=2)
    body = {"model": "small", "stream": stream, "user": "b"} | BODIES[path]
    assert gateway.http.post(path, json=body, headers={"x-api-key": "key-a"}).status_code == 200
    expected = (len(small.submits[0].prompt), 2, len(answer) + 1)
    assert usage(gateway, key="a", deployment="small") == expected == usage(gateway)
    assert gateway.metric(GatewayMetric.REQUESTS, key="a", deployment="small", status="200") == 1
    assert gateway.metric(GatewayMetric.ESTIMATED) == 0


def test_the_metrics_hold_no_key_and_no_name_that_a_client_chose(start, backends):
    gateway = start(*backends, teams={"a": {}})
    for name, key in [("small", "key-a"), ("invented", "key-a"), ("small", "key-invented")]:
        gateway.chat(name, key)
    gateway.wait_until_idle()
    text = gateway.admin("/metrics").text
    assert "key-a" not in text and "invented" not in text
    assert [gateway.metric(GatewayMetric.REQUESTS, status=status) for status in ("404", "401")] == [1, 1]


@pytest.mark.parametrize("path", [METRICS_PATH, ACTIVITY_PATH])
def test_only_the_admin_token_opens_the_usage(start, backends, path):
    gateway = start(*backends, teams={"a": {}, "b": {}})
    gateway.chat("small", "key-a")

    def ask(prefix, port=gateway.admin_port):
        return gateway.http.get(f"http://127.0.0.1:{port}{prefix}{path}", headers={"x-api-key": "key-b"})

    for prefix in ("", "/", "/key-b", "/None", "/%ff", f"/{ADMIN_TOKEN[:-1]}", f"/{ADMIN_TOKEN}x"):
        assert (ask(prefix).status_code, "hostler.dev/metrics-path" in ask(prefix).text) == (401, True)
    assert "small" in ask(f"/{ADMIN_TOKEN}").text
    assert ask(f"/{ADMIN_TOKEN}", gateway.port).status_code == 404
    gateway.configure(backends[0], admin_token=None)
    assert {ask(prefix).status_code for prefix in ("", "/", "/None", f"/{ADMIN_TOKEN}")} == {401}


def test_refused_and_counting_requests_use_no_tokens(start, backends):
    gateway = start(*backends, teams={"a": {"limits": {"tokensPerMinute": 1}}})
    assert gateway.chat("small", "key-a", temperature=-1).status_code == 400
    assert gateway.anthropic("key-a").messages.count_tokens(model="small", messages=HELLO).input_tokens
    assert usage(gateway) == (0, 0, 0)
    assert gateway.chat("small", "key-a").status_code == 200


def test_leaving_before_the_usage_comes_does_not_make_an_answer_free(start, backends, small):
    gateway = start(*backends, teams={"a": {}})
    small.say(small.encode("a") * 5, then="hold")
    with endless(gateway, "key-a") as answer:
        chunks = (line for line in answer.iter_lines() if line)
        assert len([next(chunks) for _ in range(5)]) == 5
    prompt, _, output = usage(gateway, key="a")
    assert (prompt > 0, output) == (True, 5)
    assert gateway.metric(GatewayMetric.ESTIMATED, key="a") == 1


def test_concurrent_requests_are_limited_for_one_key_and_no_other(start, backends, small):
    gateway = start(*backends, teams={"a": {"limits": {"concurrentRequests": 2}}, "b": {}})
    small.say("Once", "Once", then="hold")
    with endless(gateway, "key-a"), endless(gateway, "key-a"):
        with pytest.raises(openai.RateLimitError, match="a may have 2 requests in flight") as refusal:
            gateway.openai("key-a").chat.completions.create(model="locked", messages=HELLO)
        assert refusal.value.response.headers["retry-after"] == "1"
        assert gateway.chat("small", "key-b").status_code == 200
        assert gateway.metric(GatewayMetric.IN_FLIGHT, key="a") == 2
    gateway.wait_until_idle()
    assert gateway.chat("small", "key-a").status_code == 200
    assert gateway.metric(GatewayMetric.LIMITED, key="a", limit="concurrentRequests") == 1


def test_one_keys_uploads_leave_room_for_small_requests_and_for_other_keys(start, backends, monkeypatch):
    monkeypatch.setattr("hostler_operator.router.gateway._BODY_BYTES", 300_000)
    gateway = start(*backends, teams={"a": {}, "b": {}})
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Api-Key: key-a\r\nContent-Length: 999999\r\n\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port)) as upload:
        upload.sendall(head + bytes(300_000))
        soon(lambda: gateway.gateway._body_bytes.total == 300_000)
        large = {"unknown": "x" * 100_000}
        assert gateway.chat("small", "key-a", **large).json()["error"]["code"] == "queue_full"
        assert gateway.chat("small", "key-a").status_code == 200
        assert gateway.chat("small", "key-b", **large).status_code == 200
    gateway.wait_until_idle()
    assert gateway.gateway._body_bytes.total == 0


def test_retry_after_says_when_the_key_has_tokens_again(start, backends, small, clock):
    teams = {"a": {"limits": {"tokensPerMinute": 60}}, "b": {}}
    gateway = start(*backends, teams=teams)
    small.say(small.encode("a") * 100)
    overdrawn = gateway.chat("small", "key-a").json()["usage"]["total_tokens"] - 60
    gateway.wait_until_idle()
    gateway.configure(backends[0], teams=teams)  # A new config forgives nothing.
    with pytest.raises(anthropic.RateLimitError, match="its 60 tokens a minute") as refusal:
        gateway.anthropic("key-a").messages.create(model="small", messages=HELLO, max_tokens=1)
    wait = int(refusal.value.response.headers["retry-after"])
    assert overdrawn <= wait <= overdrawn + 1
    assert gateway.chat("small", "key-b").status_code == 200
    clock.now = overdrawn - 1
    assert gateway.chat("small", "key-a").status_code == 429
    clock.now = wait
    assert gateway.chat("small", "key-a").status_code == 200


def test_a_stream_spends_tokens_while_it_runs_and_idle_time_saves_none_up(start, backends, small, clock):
    gateway = start(*backends, teams={"a": {"limits": {"tokensPerMinute": 50}}})
    clock.now = 3600
    small.say(small.encode("a") * 50, then="hold")
    with endless(gateway, "key-a") as answer:
        chunks = (line for line in answer.iter_lines() if line)
        assert len([next(chunks) for _ in range(50)]) == 50
        assert gateway.chat("small", "key-a").status_code == 429


@settings(max_examples=100, deadline=None)
@given(cuts=st.lists(st.integers(1, 250), max_size=6), hides=st.booleans())
def test_the_meter_reads_a_stream_wherever_it_is_cut(cuts, hides):
    token = b'data: {"choices":[{"text":"\\"usage\\":"}]}\n\n'
    counts = b'data: {"id":"1","choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}\n\n'
    done = b"data: [DONE]\n\n"
    stream = token * 3 + counts + done
    edges = sorted({0, len(stream), *(cut for cut in cuts if cut < len(stream))})
    pieces = [stream[start:end] for start, end in pairwise(edges)]
    meter = Meter("/v1/completions", 100, lambda _: None, hides_usage=hides)
    assert b"".join(map(meter.read_events, [*pieces, b""])) == (token * 3 + done if hides else stream)
    assert meter.usage(is_complete=True) == Usage(prompt=7, output=3)
