# SPDX-License-Identifier: Apache-2.0
import contextlib
import os
from unittest import mock

import pytest

from hostler_api.api_keys import TOKEN_VARIABLE
from tests.support.chat_models import chat_model
from tests.support.gateway import RunningGateway
from tests.support.scripted_server import ScriptedServer


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def engine_of(model_folder):
    """The engine's own server, for a model of that name."""

    def make(name, token=None, **settings):
        model = {"source": f"file://{model_folder}", "names": [name, f"org/{name}"]}
        with mock.patch.dict(os.environ, {TOKEN_VARIABLE: f"token-of-{name}" if token is None else token}):
            return ScriptedServer(model_folder, model=model, **settings)

    return make


@pytest.fixture(scope="module")
def _engines(engine_of, tmp_path_factory):
    keys = tmp_path_factory.mktemp("auth") / "keys"
    keys.write_text("key-a\nkey-own\n")
    with engine_of("small") as small, engine_of("locked", api_keys_file=str(keys)) as locked:
        yield small, locked


@pytest.fixture
def small(_engines):
    _engines[0].reset()
    return _engines[0]


@pytest.fixture
def locked(_engines):
    """It has `auth`, with the keys `key-a` and `key-own`."""
    _engines[1].reset()
    return _engines[1]


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hostler_operator.router.gateway_process.RELOAD_SECONDS", 0.02)
    with contextlib.ExitStack() as stack:
        yield lambda *backends, **settings: stack.enter_context(
            RunningGateway(tmp_path, *backends, **settings)
        )
    assert [record.message for record in caplog.get_records("call") if record.exc_info] == []
