# SPDX-License-Identifier: Apache-2.0
"""DNS lists an address that another pod has taken. The Service leads to the real replica."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock

import pytest

from hostler_api.api_keys import CHALLENGE_HEADER, POLICY_VARIABLE, PROOF_HEADER, SERVING_FILE
from tests.support.gateway import backend
from tests.support.ports import free_port


@contextlib.contextmanager
def other_pod(proof_for):
    """Answers every request with 200, and keeps the head of each."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            heard.append(f"{self.requestline}\n{self.headers}")
            self.send_response(200)
            if proof := proof_for(self.headers.get(CHALLENGE_HEADER, "")):
                self.send_header(PROOF_HEADER, proof)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def test_a_replica_that_proves_itself_is_reached_at_its_address(start, locked):
    gateway = start(backend("locked", locked.port, auth=["key-a"], service=f"127.0.0.1:{free_port()}"))
    assert (gateway.chat("locked", "key-a").status_code, len(locked.submits)) == (200, 1)


@pytest.mark.parametrize("has_real_proof", [False, True], ids=["no proof", "that of another address"])
def test_another_pod_hears_only_a_challenge(start, locked, caplog, has_real_proof):
    def proof_for(challenge):
        if has_real_proof:
            return locked.http.get("/ready", headers={CHALLENGE_HEADER: challenge}).headers[PROOF_HEADER]
        return None

    with other_pod(proof_for) as (address, heard):
        gateway = start(backend("locked", locked.port, auth=["key-a"], replicas=address))
        assert (gateway.chat("locked", "key-a").status_code, len(locked.submits)) == (200, 1)
    (request,) = heard
    assert request.startswith("GET /ready ") and "key-a" not in request and "token-of" not in request
    assert f"{address} gives no proof" in caplog.text


def test_a_kept_connection_to_one_deployment_takes_no_request_for_another(start, small, locked):
    """Both replicas would answer to the name."""
    stale = backend("locked", locked.port, auth=["key-a"], replicas=f"127.0.0.1:{small.port}")
    gateway = start(backend("small", small.port), stale)
    assert gateway.chat("small").status_code == 200
    small.state.config.model.names.append("locked")
    try:
        assert gateway.chat("locked", "key-a").status_code == 200
    finally:
        small.state.config.model.names.pop()
    assert (len(small.submits), len(locked.submits)) == (1, 1)


def test_an_engine_with_no_token_keeps_its_share_of_the_service(start, engine_of, small, monkeypatch):
    """The Service stands for an even spread, and here leads to the older one."""
    with engine_of("small", token="") as older:
        gateway = start(backend("small", older.port))
        pool = gateway.gateway.models.by_name["small"].pool
        assert gateway.chat("small").status_code == 200
        monkeypatch.setattr("hostler_operator.router.balancer._EJECTION_SECONDS", 3600)
        monkeypatch.setattr(pool, "refresh", AsyncMock())
        pool.addresses = {f"127.0.0.1:{small.port}", f"127.0.0.1:{older.port}"}
        assert gateway.chat("small").status_code == 200
        assert (len(older.submits), small.submits) == (2, [])


def test_a_candidate_of_the_same_deployment_gets_nothing_until_it_is_admitted(
    start, engine_of, small, tmp_path, monkeypatch
):
    (tmp_path / "policy").write_text('{"open": true, "token": "token-of-small"}')
    (tmp_path / SERVING_FILE).write_text("")
    monkeypatch.setenv(POLICY_VARIABLE, str(tmp_path / "policy"))
    monkeypatch.setattr("hostler_operator.router.balancer._EJECTION_SECONDS", 0)
    with engine_of("small", token="") as candidate:
        gateway = start(backend("small", small.port, replicas=f"127.0.0.1:{candidate.port}"))
        assert (gateway.chat("small").status_code, candidate.submits) == (200, [])
        (tmp_path / SERVING_FILE).write_text("true")
        assert (gateway.chat("small").status_code, len(candidate.submits)) == (200, 1)


def test_with_no_token_no_address_is_tried(start, small):
    with other_pod(lambda _: None) as (address, heard):
        gateway = start(backend("small", small.port, replicas=address, token=None))
        assert (gateway.chat("small").status_code, heard) == (200, [])
