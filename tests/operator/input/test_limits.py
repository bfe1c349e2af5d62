# SPDX-License-Identifier: Apache-2.0
import asyncio
import gzip
import itertools
import json
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import utils

from hostler_api.errors import HostlerError
from hostler_api.hub.client import Repository
from hostler_api.spec.model import ModelSettings
from hostler_operator.health.diagnosis import failure_report
from hostler_operator.model_hub import trusted_repository
from hostler_operator.parsing.json_loader import load_json
from hostler_operator.qualify import lm_eval
from hostler_operator.qualify.case_file import MAX_CASES
from hostler_operator.qualify.evidence import Evidence
from hostler_operator.qualify.transport import (
    MAX_REPLY_BYTES,
    Endpoint,
    FaultError,
    Transport,
    UnsupportedError,
)
from tests.operator.input import samples
from tests.operator.input.excess import EXCESS
from tests.support.fake_openai import FakeOpenAI


@pytest.mark.slow
def test_past_a_limit_the_refusal_comes_within_the_operators_memory(tmp_path):
    command = [sys.executable, "-m", "tests.operator.input.excess", tmp_path]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ":".join(sys.path)}
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    for (words, *_), line in zip(EXCESS, done.stdout.splitlines(), strict=True):
        assert words in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "name", "usual", "content"),
    [
        (samples.use_manifests, "a.yaml", 5, samples.manifests),
        (samples.use_cases, "a.jsonl", 200, lambda count: samples.as_lines(samples.cases(count))),
        (samples.use_evidence, "a.json", 500, lambda count: json.dumps(samples.evidence(count)).encode()),
        (
            samples.use_evidence,
            samples.SAMPLES_FILE,
            200,
            lambda count: samples.as_lines(samples.lm_eval_samples(count)),
        ),
        (
            samples.use_checkpoint,
            "model.safetensors",
            1000,
            lambda count: samples.as_shard(samples.header(count)),
        ),
    ],
    ids=["manifests", "cases", "evidence", "lm-eval", "headers"],
)
def test_ten_times_the_input_takes_ten_times_the_calls_and_the_memory(tmp_path, use, name, usual, content):
    def cost(count):
        (path := tmp_path / name).write_bytes(content(count))
        began, calls = time.process_time(), itertools.count()
        use(path)
        seconds = time.process_time() - began
        tracemalloc.start()
        sys.setprofile(lambda *_: next(calls))
        try:
            use(path)
            return next(calls), tracemalloc.get_traced_memory()[1], seconds
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    small, large = cost(usual), cost(10 * usual)
    calls, memory, seconds = (after / before for before, after in zip(small, large, strict=True))
    print(f"{calls:.1f} times the calls, {memory:.1f} times the memory, {seconds:.1f} times the time")
    assert calls < 12 and memory < 12


@pytest.mark.slow
def test_a_record_with_the_most_scores_of_lm_eval_reads_back():
    record = Evidence.model_validate(samples.evidence(lm_eval.MAX_ITEMS + MAX_CASES))
    assert len(Evidence.parse(record.to_json()).gates[0].items) == 102_000


def test_more_scores_than_that_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lm_eval, "MAX_ITEMS", 3)
    for task in ("a", "b"):
        (tmp_path / samples.SAMPLES_FILE.replace("sums", task)).write_bytes(
            samples.as_lines(samples.lm_eval_samples(2))
        )
    with pytest.raises(HostlerError, match=r"samples_b.*use fewer tasks"):
        lm_eval.with_lm_eval(None, tmp_path)


@contextmanager
def answering(status, body=b"", **headers):
    """Yields its address, and the headers of each request that it got."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.headers)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def ask(url, times=1):
    async def run():
        server = Transport(Endpoint(url), timeout=60)
        try:
            return [await server.json("/v1/models") for _ in range(times)]
        finally:
            await server.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("body", "headers", "words"),
    [
        (gzip.compress(gzip.compress(b"{}")), {"Content_Encoding": "gzip, gzip"}, "compressed"),
        (b" " * (MAX_REPLY_BYTES + 1), {}, "more than 2 MiB"),
        (b"[" + b"{}," * 50_000 + b"{}]", {}, "more than 50,000 values"),
    ],
    ids=["gzip", "bytes", "values"],
)
def test_a_pod_cannot_fill_the_operators_memory(body, headers, words):
    with answering(200, body, **headers) as (url, _), pytest.raises(FaultError, match=words):
        ask(url)


def test_a_pods_cookies_are_not_kept():
    with answering(200, b"{}", Set_Cookie="a=b") as (url, requests):
        ask(url, times=2)
    assert [request["Cookie"] for request in requests] == [None, None]


def test_neither_a_pod_nor_the_hub_can_send_the_operator_to_another_plain_address():
    with answering(200, b"{}") as (elsewhere, requests), answering(307, Location=elsewhere) as (url, _):
        with pytest.raises(UnsupportedError, match="307"):
            ask(url)
        repository = trusted_repository(ModelSettings(source="hf://a/b"), url, seconds=60)
        with pytest.raises(HostlerError, match="without TLS"):
            repository.read("main", "config.json", 0, 8)
        with pytest.raises(HostlerError, match="without TLS"):
            repository.commit_of("main")
    assert not requests


def test_the_hub_may_redirect_to_itself_and_over_https_where_the_token_stays_behind(monkeypatch):
    onward = {"/a/b/resolve/main/config.json": "/cache", "/cache": "https://storage.invalid/blob"}
    tokens = []

    def answer(_, request):
        tokens.append(request.headers.get("Authorization"))
        place = onward.get(request.url.path)
        return utils.httpx.Response(302 if place else 200, headers={"Location": place or ""}, text="{}")

    monkeypatch.setenv("HF_TOKEN", "token")
    monkeypatch.setattr(utils.httpx.HTTPTransport, "handle_request", answer)
    repository = Repository("a/b", "http://hub.invalid", follows_plain_redirects=False)
    assert repository.read("main", "config.json", 0, 8) == b"{}"
    assert tokens == ["Bearer token", "Bearer token", None]


def test_a_server_that_miscounts_tokens_gets_no_larger_haystack():
    with FakeOpenAI() as server:
        server.intercept = lambda path, body: (200, {"count": 1}) if path == "/tokenize" else None
        server.qualify("needles", needles={"tokens": [2000]})
    assert 1500 < max(len(str(body).split()) for _, body in server.requests) < 2200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_values_are_counted_in_any_encoding(encoding):
    content = json.dumps(['"', 1, 2, 3]).encode(encoding)
    assert load_json(content, max_values=5) == ['"', 1, 2, 3]
    with pytest.raises(ValueError, match="more than 4 values"):
        load_json(content, max_values=4)


@pytest.mark.parametrize("half", [rb"\ud800", b"\xed\xa0\x80"])
def test_half_of_a_surrogate_pair_is_replaced_whether_escaped_or_not(half):
    assert load_json(b'["a%s"]' % half) == ["a?"]


def test_a_reported_reason_is_one_word():
    assert failure_report(json.dumps({"reason": "SomethingNewer", "message": ""}))
    assert not failure_report(json.dumps({"reason": "a" * 1000, "message": ""}))
