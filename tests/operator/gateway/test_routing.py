# SPDX-License-Identifier: Apache-2.0
"""The gateway between the vendors' clients and the engine's own server."""

import asyncio
import contextlib
import json
import logging
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from typer.testing import CliRunner

from hostler_api.errors import HostlerError
from hostler_api.gateway_config import ACTIVITY_PATH, HEALTH_PATH
from hostler_api.metrics import QUALIFICATION_HEADER, GatewayMetric, Metric
from hostler_operator.cli import app
from hostler_operator.router import body_reader
from hostler_operator.router.body_reader import Summarizer
from hostler_operator.router.request_body import summarize
from hostler_operator.telemetry.logs import JsonFormatter
from tests.support.gateway import backend, soon
from tests.support.ports import free_port
from tests.support.scripted_server import events
from tests.support.waiting import eventually

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def gateway(start, small, locked):
    return start(
        backend("small", small.port, names=["small", "org/small"], max_model_len=4096),
        backend("locked", locked.port, auth=["key-a", "key-own"]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["org/small", "locked"])
def test_every_api_reaches_the_model_that_it_names(gateway, small, locked, name):
    engine, other = (locked, small) if name == "locked" else (small, locked)
    engine.say(*["Yes."] * 8)
    client, claude = gateway.openai("key-own"), gateway.anthropic("key-own")
    chat = {"model": name, "messages": HELLO}
    texts = [
        client.chat.completions.create(**chat).choices[0].message.content,
        "".join(
            c.choices[0].delta.content or "" for c in client.chat.completions.create(**chat, stream=True)
        ),
        client.completions.create(model=name, prompt="Hi").choices[0].text,
        client.responses.create(model=name, input="Hi").output_text,
        list(client.responses.create(model=name, input="Hi", stream=True))[-1].response.output_text,
        claude.messages.create(**chat, max_tokens=9).content[0].text,
    ]
    with claude.messages.stream(**chat, max_tokens=9) as stream:
        texts.append(stream.get_final_text())
    assert texts == ["Yes."] * 7
    assert (len(engine.submits), other.submits) == (7, [])

    size = len(engine.submits[0].prompt)
    assert claude.messages.count_tokens(**chat).input_tokens == size
    assert client.responses.input_tokens.count(model=name, input="Hi").input_tokens == size
    key = {"x-api-key": "key-own"}
    tokens = gateway.http.post("/tokenize", json={"model": name, "prompt": "Hi"}, headers=key).json()[
        "tokens"
    ]
    text = gateway.http.post("/detokenize", json={"model": name, "tokens": tokens}, headers=key).json()
    assert text["prompt"] == "Hi"


def test_both_clients_list_the_models_that_their_key_may_use(gateway):
    for client_of in (gateway.openai, gateway.anthropic):
        assert [card.id for card in client_of("key-own").models.list()] == ["small", "org/small", "locked"]
        assert [card.id for card in client_of("stranger").models.list()] == ["small", "org/small"]
        assert client_of().models.retrieve("org/small").max_model_len == 4096


def test_an_unknown_model_gets_404_with_those_that_the_key_may_see(gateway):
    with pytest.raises(openai.NotFoundError) as refusal:
        gateway.openai().chat.completions.create(model="large", messages=HELLO)
    assert refusal.value.body["message"] == "There is no model 'large'. This key may use: small, org/small."
    assert refusal.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError, match="small, org/small, locked") as refusal:
        gateway.anthropic("key-a").messages.create(model="large", messages=HELLO, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "not_found_error"


def test_the_refusal_stays_short_with_many_models_and_a_long_name(start):
    gateway = start(*(backend(f"model-{number}", free_port()) for number in range(100)))
    message = gateway.chat("x" * 1000).json()["error"]["message"]
    assert len(message) < 800 and message.endswith("model-39. /v1/models lists all 100.")


def test_of_two_that_claim_a_name_the_first_keeps_it(start, small, locked):
    gateway = start(backend("small", small.port), backend("locked", locked.port, names=["small", "locked"]))
    assert gateway.chat("small").status_code == 200
    assert (len(small.submits), locked.submits) == (1, [])
    assert [card["id"] for card in gateway.http.get("/v1/models").json()["data"]] == ["small", "locked"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "truncated"),
        (b"{}", "names no model. This key may use: small"),
        (b"[1]", "Expected `object`, got `array`"),
        (b'{"model": 1}', "$.model"),
        (b'{"model": "small"} x', "trailing characters"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b'{"model": "small", "stream": "maybe"}', "$.stream"),
        (b'{"model": "small", "a": ' + b"[" * 10**5, "recursion"),
        (b'{"model": "small"}', "missing required field `messages`"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_body_gets_400_with_its_cause(gateway, body, cause):
    answer = gateway.http.post("/v1/chat/completions", content=body)
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (400, True), answer.text


def test_the_apis_port_leads_to_nothing_but_the_api(gateway):
    for path in ("/metrics", ACTIVITY_PATH, "/hostler/report", "/v1/models/../../metrics", "/v1/embeddings"):
        for method in ("GET", "POST"):
            assert gateway.http.request(method, path, json={"model": "small"}).status_code == 404
    answer = gateway.http.get("/v1/completions")
    assert (answer.status_code, answer.headers["allow"]) == (405, "POST")


def test_a_client_cannot_pass_for_the_gates(gateway, small):
    body = {"model": "small", "prompt": "Hi"}
    assert gateway.http.post("/v1/completions", json=body, headers={QUALIFICATION_HEADER: "1"}).is_success
    lines = small.http.get("/metrics").text.splitlines()
    counts = [line.split()[-1] for line in lines if line.startswith(Metric.QUALIFICATION_RESPONSES.exported)]
    assert set(counts) == {"0.0"}


def test_a_conversation_keeps_its_replica(start, engine_of, small, monkeypatch):
    with engine_of("small") as second:
        gateway = start(backend("small", free_port()))
        pool = gateway.gateway.models.by_name["small"].pool

        async def resolve():
            pool.addresses = {f"127.0.0.1:{small.port}", f"127.0.0.1:{second.port}"}

        monkeypatch.setattr(pool, "refresh", resolve)

        def replica_of(messages):
            before = len(small.submits)
            assert gateway.chat("small", messages=messages).status_code == 200
            return len(small.submits) - before

        openings = [[{"role": "user", "content": f"Topic {number}"}] for number in range(24)]
        first = [replica_of(opening) for opening in openings]
        later = [{"role": "assistant", "content": "Yes."}, *HELLO]
        assert [replica_of(opening + later) for opening in openings] == first
        assert set(first) == {0, 1}


def test_connections_are_kept_on_both_sides(gateway, small):
    def connections():
        return set(small._listener.server_state.connections)

    before, sockets, used = connections(), set(), set()
    for stream in (True, False, True):
        answer = gateway.chat("small", stream=stream)
        sockets.add(answer.extensions["network_stream"].get_extra_info("client_addr"))
        used |= connections() - before
    assert (len(sockets), len(used)) == (1, 1)


def test_a_client_that_leaves_ends_its_generation(gateway, small):
    small.say("Once", then="hold")
    body = {"model": "small", "prompt": "Hi", "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as answer:
        next(answer.iter_lines())
    soon(lambda: small.aborts)


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
def test_a_stream_has_the_events_that_it_would_have_without_the_gateway(gateway, small, options):
    small.say("Yes, it is.", "Yes, it is.")
    body = {"model": "small", "messages": HELLO, "stream": True, "stream_options": options}
    direct, relayed = (each.http.post("/v1/chat/completions", json=body) for each in (small, gateway))
    same = {"id": "", "created": 0}
    assert [event | same for event in events(relayed)] == [event | same for event in events(direct)]
    assert relayed.text.endswith("\n\ndata: [DONE]\n\n")


def test_a_large_body_is_parsed_in_another_process(gateway, small, monkeypatch):
    monkeypatch.setattr(body_reader, "summarize", lambda body: pytest.fail("It was parsed on the loop."))
    assert gateway.chat("small", unknown="x" * 2**20).status_code == 200
    assert gateway.chat("large", unknown="x" * 2**20).status_code == 404


def test_a_large_body_gets_its_own_summary_after_a_cancellation_and_a_crash():
    bodies = [json.dumps({"model": name, "prompt": name * 2**20}).encode() for name in "abc"]

    async def scenario():
        summarizer = Summarizer()
        left = asyncio.create_task(summarizer.summarize(bodies[0]))
        await asyncio.sleep(0)
        left.cancel()
        summaries = [await summarizer.summarize(bodies[1])]
        summarizer._ordinary._child.kill()
        await summarizer._ordinary._child.wait()
        summaries.append(await summarizer.summarize(bodies[2]))
        await summarizer.aclose()
        return summaries

    assert asyncio.run(scenario()) == [summarize(body) for body in bodies[1:]]


def test_a_long_conversation_does_not_wait_for_the_largest_bodies():
    conversation = json.dumps({"model": "a", "prompt": "a" * 2**20}).encode()

    async def scenario():
        async with contextlib.aclosing(Summarizer()) as summarizer, asyncio.timeout(60):
            await summarizer.summarize(conversation * 3)
            summarizer._largest._child.send_signal(signal.SIGSTOP)
            stuck = asyncio.create_task(summarizer.summarize(conversation * 3))
            await asyncio.sleep(0)
            model = (await summarizer.summarize(conversation)).fields.model
            summarizer._largest._child.send_signal(signal.SIGCONT)
            await stuck
            return model

    assert asyncio.run(scenario()) == "a"


def test_a_bad_config_leaves_the_last_good_one_in_force(gateway, small, caplog):
    gateway.file.write_text('{"backends": [{"deployment": "small", "names": [], "service": "no port"}]}')
    soon(lambda: gateway.metric(GatewayMetric.CONFIG_VALID) == 0)
    assert gateway.chat("small").status_code == 200
    assert "backends[0].service" in caplog.text
    gateway.configure(backend("renamed", small.port, names=["org/small"]))
    assert [gateway.chat(name).status_code for name in ("small", "org/small")] == [404, 200]
    assert gateway.metric(GatewayMetric.CONFIG_VALID) == 1


def test_the_log_has_a_line_for_each_request_and_nothing_that_the_client_wrote(start, small, caplog):
    caplog.set_level(logging.INFO, "hostler_operator")
    gateway = start(backend("small", small.port), teams={"a": {}})
    answer = gateway.chat("small", "key-a", "a secret prompt")
    gateway.chat("a secret name", "key-a")
    gateway.chat("small", "key-of-nobody")
    gateway.wait_until_idle()
    lines = [JsonFormatter().format(record) for record in caplog.records if "operator" in record.name]
    first, second, third = (line for line in map(json.loads, lines) if "status" in line)
    assert (first["id"], first["key"], first["deployment"]) == (answer.headers["x-request-id"], "a", "small")
    assert first["prompt_tokens"] == answer.json()["usage"]["prompt_tokens"]
    assert (second["cause"], third["status"]) == ("model_not_found", 401)
    assert not [line for line in lines if "a secret" in line or '"key-' in line]


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer key-a\0\r\n\r\n",
        b"Authorization: Bearer key-a" + b"a" * 10**4 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nkey-a\r\n",
    ],
    ids=["null", "long", "chunk"],
)
def test_malformed_http_gets_400_and_stays_out_of_the_log(gateway, caplog, rest):
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n" + rest)
        assert b" 400 " in client.recv(100)
    assert "key-a" not in caplog.text


@pytest.mark.parametrize(("text", "cause"), [(None, "Cannot read"), ("{", "is not valid"), ("{}", "--port")])
def test_a_gateway_that_cannot_start_says_why(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr("hostler_operator.commands.route.configure_logging", lambda *_, **__: None)
    if text is not None:
        (tmp_path / "config").write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [f"--port={taken.getsockname()[1]}", f"--admin-port={free_port()}"]
        result = CliRunner().invoke(
            app, ["gateway", f"--config={tmp_path}/config", "--host=127.0.0.1", *ports]
        )
    assert isinstance(result.exception, HostlerError) and cause in result.exception.message


@pytest.mark.slow
def test_the_process_finishes_its_streams_after_sigterm(tmp_path, engine_of):
    port, admin_port = free_port(), free_port()
    sleeper = backend("small", engine_port := free_port(), may_sleep=True)
    (tmp_path / "config").write_text(json.dumps({"backends": [sleeper], "admin_token": "t"}))
    flags = [
        f"--config={tmp_path}/config",
        "--host=127.0.0.1",
        f"--port={port}",
        f"--admin-port={admin_port}",
    ]
    hasty = "from hostler_operator import cli; from hostler_operator.router import proxy"
    command = [
        sys.executable,
        "-c",
        f"{hasty}; proxy._DRAIN_DELAY_SECONDS = 0; cli.main()",
        "gateway",
        *flags,
    ]
    environment = {"PYTHONPATH": ":".join(sys.path)}
    with (
        subprocess.Popen(command, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
        ThreadPoolExecutor() as threads,
    ):
        try:
            eventually(lambda: http.get(HEALTH_PATH).is_success)
            body = {"model": "small", "prompt": "Hi", "stream": True}
            asking = threads.submit(http.post, "/v1/completions", json=body)
            soon(lambda: http.get(f"http://127.0.0.1:{admin_port}/t{ACTIVITY_PATH}").json()["models"])
            process.send_signal(signal.SIGTERM)
            with engine_of("small", port=engine_port):
                assert asking.result().text.endswith("[DONE]\n\n")
                assert asking.result().headers["connection"] == "close"
            assert process.wait(60) == 0
        finally:
            process.kill()
