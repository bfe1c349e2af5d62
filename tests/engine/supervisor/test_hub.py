# SPDX-License-Identifier: Apache-2.0
import json

import pytest

from tests.support.chat_models import CONFIG, chat_model
from tests.support.engine_process import EngineProcess, eventually
from tests.support.fake_hub import REPOSITORY, FakeHub

pytestmark = pytest.mark.slow

SHARDS = ["a.safetensors", "b.safetensors"]
INDEX = "model.safetensors.index.json"
SMALL = ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def hub(tmp_path):
    files = {path.name: path.read_bytes() for path in chat_model(tmp_path / "published").iterdir()}
    files[INDEX] = json.dumps(
        {"metadata": {"total_size": 2**25}, "weight_map": dict(enumerate(SHARDS))}
    ).encode()
    unwanted = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py"]
    with FakeHub(files | {name: name.encode() for name in SHARDS + unwanted}) as hub:
        yield hub


def launch(hub, folder, repository=REPOSITORY, revision=None, token="", **config):
    env = {
        "HF_ENDPOINT": f"http://user:mirror-password@127.0.0.1:{hub.server_port}"
        if hub.outage
        else f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(folder / "home"),
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": token,
        "NO_PROXY": "127.0.0.1",
    }
    model = {"source": f"hf://{repository}", "revision": revision, "names": ["model"]}
    return EngineProcess(folder, None, unruly=True, env=env, model=model, **config)


def test_only_what_is_needed_is_fetched_and_a_later_start_needs_no_hub(hub, tmp_path):
    hub.token = "hf_secret"
    with launch(hub, tmp_path, revision="v1", token="hf_secret") as engine:
        engine.wait_ready()
        assert sorted(hub.downloads) == sorted([*SMALL, INDEX, *SHARDS])
        assert "hf_secret" not in engine.log
    hub.outage = True
    with launch(hub, tmp_path, revision="v1") as engine:
        assert engine.wait_ready().http.post("/tokenize", json={"prompt": "the"}).json()["count"] == 1


def test_dummy_weights_need_no_checkpoint_and_are_not_mistaken_for_one(hub, tmp_path):
    with launch(hub, tmp_path, engine={"loadFormat": "Dummy"}) as engine:
        engine.wait_ready()
        assert sorted(hub.downloads) == SMALL
    hub.outage = True
    with launch(hub, tmp_path) as engine:
        assert engine.failure()["reason"] == "ModelDownloadFailed"


def test_a_download_shows_its_progress_and_yields_to_sigterm(hub, tmp_path):
    hub.files["a.safetensors"] = bytes(2**25)
    hub.flowing.clear()
    with launch(hub, tmp_path) as engine:
        engine.connect()
        eventually(lambda: "of 32 MiB" in engine.http.get("/ready").json()["detail"])
        assert engine.http.get("/health").json()["status"] == "Downloading"
        assert "of 32 MiB" in engine.log
        engine.process.terminate()
        assert engine.process.wait(60) == 0


def test_an_unsupported_architecture_is_refused_before_its_weights_move(hub, tmp_path):
    hub.files["config.json"] = json.dumps(CONFIG | {"model_type": "t5", "architectures": ["T5"]}).encode()
    with launch(hub, tmp_path) as engine:
        assert engine.failure()["reason"] == "UnsupportedModel"
    assert not set(SHARDS) & set(hub.downloads)


def test_so_is_a_layout_that_its_heads_do_not_allow(hub, tmp_path):
    with launch(hub, tmp_path, parallelism={"tensor": 3}) as engine:
        assert "tensor can be 1 or 2" in engine.failure()["message"]
    assert not set(SHARDS) & set(hub.downloads)


def with_index(weight_map):
    documents = {"config.json": CONFIG, INDEX: {"metadata": None, "weight_map": weight_map}}
    return {name: json.dumps(document).encode() for name, document in documents.items()}


@pytest.mark.parametrize(
    ("state", "arguments", "reason", "cause"),
    [
        ({}, {"repository": "owner/absent"}, "ModelNotFound", "no model owner/absent"),
        ({}, {"repository": "a/b/c"}, "InvalidConfig", "hf://owner/name"),
        ({}, {"revision": "v9"}, "ModelNotFound", "no revision 'v9'"),
        ({"token": "hf_right"}, {"token": "hf_wrong"}, "ModelAccessDenied", "is gated"),
        ({"outage": True}, {}, "ModelDownloadFailed", "502"),
        ({"files": {"config.json": json.dumps(CONFIG).encode()}}, {}, "UnsupportedModel", "only safetensors"),
        ({"files": with_index([])}, {}, "CorruptWeights", "malformed"),
        ({"files": with_index({"a": "*"})}, {}, "UnsupportedModel", "Only .safetensors"),
        ({"files": {"model.gguf": b"GGUF"}}, {}, "ModelNotFound", "no config.json"),
    ],
)
def test_each_fault_has_its_reason(hub, tmp_path, state, arguments, reason, cause):
    vars(hub).update(state)
    with launch(hub, tmp_path, **arguments) as engine:
        failure = engine.failure()
        assert (failure["version"], failure["reason"]) == (1, reason)
        assert cause in failure["message"]
        for unwanted in ("Traceback", "hf_wrong", "mirror-password"):
            assert unwanted not in engine.log
