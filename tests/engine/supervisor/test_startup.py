# SPDX-License-Identifier: Apache-2.0
"""The config, local models, and the termination message."""

import json
import socket
import subprocess
import sys

import pytest

from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.cli import write_failure
from hostler_engine.supervisor.config import load_config
from hostler_engine.supervisor.fetch import fetch_model
from hostler_engine.supervisor.listener import bind
from tests.support.chat_models import CONFIG, chat_model
from tests.support.engine_process import EngineProcess

GOOD = {"version": 1, "model": {"source": "hf://a/b", "names": ["b"]}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(GOOD | {"engine": {"maxModelLength": 9}}), "Unknown key engine.maxModelLength"),
        (json.dumps(GOOD | {"version": 2}), "version: Input should be 1"),
        (json.dumps(GOOD | {"restartPolicy": {"window": "30"}}), "restartPolicy.window"),
        (json.dumps(GOOD | {"restartPolicy": {"hangTimeout": "0s"}}), "restartPolicy.hangTimeout"),
        (json.dumps(GOOD | {"model": {"source": "hf://a/b", "names": []}}), "model.names"),
        ("version: 1", "Invalid JSON"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(HostlerError, match=cause) as raised:
        load_config(tmp_path / "config.json")
    assert raised.value.reason == Reason.INVALID_CONFIG


@pytest.mark.parametrize(
    ("source", "config", "reason", "cause"),
    [
        ("file://{}/absent", "{}", Reason.MODEL_NOT_FOUND, "There is no folder"),
        ("file://{}/config.json", "{}", Reason.MODEL_NOT_FOUND, "the folder that holds"),
        ("file://{}", None, Reason.MODEL_NOT_FOUND, "has no config.json"),
        ("file://{}", '{"model_type": "lla', Reason.UNSUPPORTED_MODEL, "not valid JSON"),
        ("file://{}", "[]", Reason.UNSUPPORTED_MODEL, "JSON object"),
        (
            "file://{}",
            json.dumps(CONFIG | {"model_type": "t5", "architectures": ["T5"]}),
            Reason.UNSUPPORTED_MODEL,
            "(?i)t5",
        ),
        ("gs://bucket/model", None, Reason.INVALID_CONFIG, "hf://, s3://, oci:// or file://"),
    ],
)
def test_a_bad_local_model_has_its_reason(tmp_path, source, config, reason, cause):
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    model = {"source": source.format(tmp_path), "names": ["model"]}
    with pytest.raises(HostlerError, match=cause) as raised:
        fetch_model(EngineConfig.model_validate(GOOD | {"model": model}), print)
    assert raised.value.reason == reason


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_link_that_leads_out_of_the_mounted_folder_is_named(tmp_path, name):
    (chat_model(tmp_path) / name).unlink(missing_ok=True)
    for link in (name, "README.md"):
        (tmp_path / link).symlink_to("../../blobs/0123")
    model = {"source": f"file://{tmp_path}", "names": ["model"]}
    with pytest.raises(HostlerError, match=f"{name} links to ../../blobs/0123.*--local-dir"):
        fetch_model(EngineConfig.model_validate(GOOD | {"model": model}), print)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(HostlerError, match=f"127.0.0.1:{port}"):
            bind("127.0.0.1", port)


def test_a_long_failure_still_fits_the_kubelets_limit(tmp_path):
    write_failure(tmp_path / "log", Reason.ENGINE_CRASHED, "cause " + '東"\udcff' * 9000)
    written = (tmp_path / "log").read_bytes()
    assert len(written) <= 4096
    assert json.loads(written)["message"].startswith("cause 東")


@pytest.mark.slow
def test_the_supervisor_serves_a_chat_model_without_torch(tmp_path):
    script = """
import pathlib, sys
from hostler_api.server_settings import ServerSettings
from hostler_engine.supervisor.main import ServedModel, load_tokenizer_in_subprocess
folder = pathlib.Path(sys.argv[1])
model = ServedModel(folder, load_tokenizer_in_subprocess(folder), ServerSettings())
template = model.require_chat("messages").template
template.render([{"role": "user"}], None, {}, add_generation_prompt=True, continue_final_message=False)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, chat_model(tmp_path)], check=True)


@pytest.mark.slow
def test_a_damaged_tokenizer_is_the_reason_though_the_core_fails_first(tmp_path):
    model = chat_model(tmp_path / "model")
    (model / "tokenizer.json").write_text("{}")
    (model / "start").write_text(Reason.INSUFFICIENT_MEMORY)
    with EngineProcess(tmp_path, model.as_uri(), unruly=True) as engine:
        assert "tokenizer.json" in engine.failure()["message"]
        assert "Traceback" not in engine.log
