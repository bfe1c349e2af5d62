# SPDX-License-Identifier: Apache-2.0
import logging

import anthropic
import openai
import pytest

from hostler_engine.server.gate import OPEN_PATHS
from hostler_engine.server.keys import Keys
from tests.support.chat_models import chat_model
from tests.support.scripted_server import ScriptedServer

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("guarded"))
    with ScriptedServer(folder, apiKeysFile=str(folder / "keys")) as server:
        yield server


def mount(server, content):
    """Replaces the file at once, as the kubelet does."""
    (server.folder / "next").write_bytes(content)
    (server.folder / "next").replace(server.folder / "keys")


def admits(server, key):
    return (
        server.http.get("/v1/models", headers={"Authorization": f"Bearer {key}".strip()}).status_code == 200
    )


def test_every_path_but_the_probes_and_metrics_needs_a_key(guarded):
    mount(guarded, b"one")
    paths = guarded.http.get("/openapi.json", headers={"x-api-key": "one"}).json()["paths"]
    assert {"/v1/messages", "/tokenize", "/hostler/report"} < paths.keys()
    for path in [*paths, "/openapi.json", "/not-yet-a-route", "/health/", "/metrics/x"]:
        statuses = {guarded.http.request(method, path).status_code for method in ("GET", "POST", "OPTIONS")}
        assert statuses == ({200, 405} if path in ("/health", "/ready", "/metrics") else {401}), path
    assert paths.keys() > OPEN_PATHS


def test_both_clients_get_in_with_a_key_and_are_told_why_not(guarded):
    mount(guarded, b"one")
    assert guarded.openai("one").chat.completions.create(model="model", messages=HELLO).choices
    assert guarded.anthropic("one").messages.count_tokens(model="model", messages=HELLO).input_tokens
    with pytest.raises(openai.AuthenticationError, match="Authorization: Bearer"):
        guarded.openai("two").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic("two").messages.count_tokens(model="model", messages=HELLO)


def test_keys_rotate_with_no_restart_and_stay_out_of_the_log(guarded, caplog):
    caplog.set_level(logging.INFO, "hostler_engine")
    keys = ["sk-old", "sk-new", "sk-", ""]
    for content, admitted in [
        (b"sk-old\n", ["sk-old"]),
        (b"\xef\xbb\xbfsk-old\r\n\r\n sk-new \r\n", ["sk-old", "sk-new"]),
        (b"sk-new", ["sk-new"]),
        (b" \n", []),
    ]:
        mount(guarded, content)
        assert [key for key in keys if admits(guarded, key)] == admitted
    assert "Accepting 2 API keys" in caplog.text
    assert "sk-" not in caplog.text


def test_a_file_that_vanishes_lets_nobody_in(guarded):
    mount(guarded, b"one")
    assert admits(guarded, "one")
    (guarded.folder / "keys").unlink()
    assert not admits(guarded, "one")


def test_the_environments_key_counts_only_without_a_file(monkeypatch, tmp_path):
    monkeypatch.delenv("HOSTLER_API_KEY", raising=False)
    assert not Keys(None).required
    monkeypatch.setenv("HOSTLER_API_KEY", "one")
    assert [Keys(None).accepts(key) for key in (b"one", b"two")] == [True, False]
    assert not Keys(str(tmp_path / "absent")).accepts(b"one")
    monkeypatch.setenv("HOSTLER_API_KEY", "")
    assert Keys(None).required
    assert not Keys(None).accepts(b"")
