# SPDX-License-Identifier: Apache-2.0
"""`hostler plan`, and the operator's refusal of what cannot fit."""

import asyncio
import json
import re

import pytest
import yaml
from huggingface_hub import constants, utils
from typer.testing import CliRunner

from benchmarks import published
from benchmarks.cases import DENSE
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator import model_hub
from hostler_operator.cli import app
from hostler_operator.engine_config import EngineEnvironment, engine_config
from tests.support import full_size
from tests.support.chat_models import CONFIG
from tests.support.deployments import deployment, manifest, merged
from tests.support.fake_hub import COMMIT, REPOSITORY, FakeHub
from tests.support.headers import header, plain_tensors

GIB = 2**30
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
ON_THE_HUB = {"model": {"source": f"hf://{REPOSITORY}"}}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(model_hub, "_facts_cache", {})
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    utils.close_session()
    with FakeHub({"config.json": json.dumps(DENSE).encode()}) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def plan(spec, *options):
    text = yaml.safe_dump(manifest(**ON_THE_HUB | spec))
    return CliRunner().invoke(
        app, ["plan", "-f", "-", *map(str, options)], input=text, catch_exceptions=False
    )


def refusal(hub, spec, gpu_memory=None, commit=COMMIT):
    parsed = deployment(**ON_THE_HUB | spec).spec
    config = engine_config("demo", parsed, EngineEnvironment(parsed.model.source, None, "CPU"))
    return asyncio.run(
        model_hub.memory_refusal(config, parsed, commit=commit, chart_mirror=hub.url, gpu_memory=gpu_memory)
    )


def as_patch(remedy):
    patch = {}
    for path, value in yaml.safe_load(f"{{{remedy}}}").items():
        for key in reversed(path.split(".")):
            value = {key: value}
        patch = merged(patch, value)
    return patch


def test_a_plan_from_the_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    result = plan(GPU | {"kvCache": {"blocks": 2048}}, "--gpu-memory", "80Gi", "--model-dir", tmp_path)
    assert result.exit_code == 0
    assert re.search(r"Weights +15.26 GiB", result.output)
    assert re.search(
        r"KV cache +18.00 GiB +2,048 blocks", result.output
    )  # 36 x 2 x 8 x 128 x 2 bytes a token
    assert "It fits. The KV cache holds 131,072 tokens" in result.output
    assert "Speculation: NGram with a depth of 31, by default." in result.output


@pytest.mark.parametrize(
    ("spec", "gpu", "offered"),
    [
        (GPU | {"engine": {"maxModelLen": 35000}}, "24Gi", ["engine.maxModelLen", "engine.maxBatchTokens"]),
        (GPU | {"engine": {"maxModelLen": 40000}, "kvCache": {"blocks": 900}}, "22Gi", ["kvCache.blocks"]),
        (GPU | {"engine": {"dtype": "float32"}}, "24Gi", ["engine.dtype"]),
        (GPU, "16Gi", []),
        (
            {"resources": {"limits": {"memory": "40Gi"}}, "kvCache": {"dram": {"size": "16Gi"}}},
            None,
            ["kvCache.dram.size", "engine.dtype", "resources.limits.memory"],
        ),
        (
            {
                "resources": {"limits": {"memory": "20Gi"}},
                "kvCache": {"dram": {"size": "16Gi"}},
                "parallelism": {"tensor": 4, "nodes": 2},
            },
            None,
            ["kvCache.dram.size", "engine.dtype", "resources.limits.memory"],
        ),
    ],
)
def test_every_remedy_that_is_offered_fits(hub, spec, gpu, offered):
    options = ["--gpu-memory", gpu] if gpu else []
    result = plan(spec, *options)
    assert result.exit_code == 1
    remedies = [line.strip() for line in result.output.partition("Any one of these would:\n")[2].splitlines()]
    if gpu:
        size = int(re.fullmatch(r"a GPU of (\d+)Gi", remedies.pop())[1])
        assert [plan(spec, "--gpu-memory", f"{each}Gi").exit_code for each in (size - 1, size)] == [1, 0]
        layout, count = re.fullmatch(r"(.*), on (\d+) GPUs", remedies.pop()).groups()
        wider = yaml.safe_load(layout) | {"resources": {"limits": {"nvidia.com/gpu": int(count)}}}
        assert plan(merged(spec, wider), *options).exit_code == 0
    assert [remedy.partition(":")[0] for remedy in remedies] == offered
    for remedy in remedies:
        assert plan(merged(spec, as_patch(remedy)), *options).exit_code == 0, remedy


def test_packed_bytes_come_from_headers_without_the_weights(hub):
    name = "model.layers.0.mlp.up_proj.weight"
    packed = {name: ("F8_E4M3", (12288, 4096)), f"{name}_scale_inv": ("F32", (96, 32))}
    hub.files[INDEX] = json.dumps({"weight_map": {name: "a.safetensors"}}).encode()
    hub.files["a.safetensors"] = header(plain_tensors(DENSE) | packed)[0] + bytes(2**21)
    hub.flowing.clear()  # a reader that wanted the whole file would wait for ever
    assert re.search(r"Weights +15.21 GiB", plan(GPU, "--gpu-memory", "80Gi").output)  # 96 MiB became 48


def test_a_card_gives_its_memory_and_its_number_type(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published.GEMMA3_27B))

    def planned(*options):
        return plan(GPU, "--model-dir", tmp_path, "--card", *options).output

    assert "a GPU of 95.01 GiB" in planned("sm_120")
    outputs = [planned(card, "--gpu-memory", "200Gi") for card in ("A100", "V100")]
    assert "a GPU of 200.00 GiB" in outputs[1]
    in_16_bits, in_32_bits = (float(re.search(r"Weights +([\d.]+)", output)[1]) for output in outputs)
    assert in_32_bits == pytest.approx(2 * in_16_bits, rel=1e-3)  # Gemma 3 overflows float16.
    with pytest.raises(HostlerError, match="--card is 'sm_12', which is no known card"):
        planned("sm_12")


def test_a_gpu_that_the_manifest_does_not_ask_for_is_pointed_out(hub):
    outputs = [plan(spec, "--gpu-memory", "80Gi").output for spec in ({}, GPU)]
    assert ["asks for no GPU" in output for output in outputs] == [True, False]


def test_the_token_goes_to_the_users_hub_and_not_to_a_manifests_mirror(hub, monkeypatch):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert plan(GPU, "--gpu-memory", "80Gi").exit_code == 0
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/another")
    with pytest.raises(HostlerError, match="is gated"):
        plan(merged(ON_THE_HUB | GPU, {"model": {"mirror": hub.url}}), "--gpu-memory", "80Gi")


@pytest.mark.parametrize(
    ("spec", "files", "gpu", "cause"),
    [
        (GPU, {}, None, "asks for a GPU.*--gpu-memory"),
        ({}, {}, None, "no resources.limits.memory"),
        (GPU, {}, "80", "such as 80Gi"),
        (GPU, {}, "80GB", "such as 80Gi"),
        ({"model": {"source": "pvc://models"}}, {}, "80Gi", "--model-dir"),
        ({"model": {"source": "hf://owner/absent"}}, {}, "80Gi", "no model owner/absent"),
        ({"engine": {"maxModelLen": 2**20}}, {}, "80Gi", "positions"),
        (GPU, {"model.safetensors": header({"a": ("F32", (1,))})[0]}, "80Gi", "lack the tensor"),
        (GPU, {"config.json": b"[]"}, "80Gi", "damaged"),
        (GPU, {INDEX: b'{"weight_map": 1}'}, "80Gi", "damaged"),
        (GPU, {"model.safetensors": b"version https://git-lfs"}, "80Gi", "Git LFS pointer"),
        (GPU, {"model.safetensors": b"<!DOCTYPE html>"}, "80Gi", "damaged"),
        (GPU, {"model.safetensors": b"\x08" + bytes(7) + b'{"a": 1}'}, "80Gi", "damaged"),
        (GPU, {"config.json": json.dumps(CONFIG | {"model_type": "t5"}).encode()}, "80Gi", "'t5'"),
    ],
)
def test_bad_input_names_its_cause(hub, spec, files, gpu, cause):
    hub.files |= files
    with pytest.raises(HostlerError, match=cause):
        plan(spec, *(["--gpu-memory", gpu] if gpu else []))


def test_the_operator_refuses_with_numbers_and_reads_a_commit_once(hub):
    error = refusal(hub, GPU | {"engine": {"maxModelLen": 40000}}, 20 * GIB)
    assert error.reason == Reason.INSUFFICIENT_MEMORY
    assert re.search(
        r"weights 15.26 GiB.*GPU of 20.00 GiB.*maxModelLen: \d+; .*on 2 GPUs; a GPU of 26Gi", error.message
    )
    assert "resources.limits.memory: " in refusal(hub, {"resources": {"limits": {"memory": "8Gi"}}}).message
    assert refusal(hub, GPU | {"engine": {"maxModelLen": 2**20}}).reason == Reason.INVALID_CONFIG
    assert (hub.reads, hub.downloads) == (["config.json"], [])


@pytest.mark.parametrize(
    ("config", "spec", "words"),
    [
        (DENSE, {"parallelism": {"tensor": 3}}, "On 3 devices, use tensor 1 x pipeline 3"),
        (DENSE, {"parallelism": {"tensor": 2, "decodeContext": 2}}, "qwen3 has no latent cache"),
        (full_size.GLM_EXL3, {"parallelism": {"tensor": 8}}, "4 slices.*use tensor 4 x pipeline 2"),
        (DENSE, {"engine": {"speculation": {"method": "MTP"}}}, "MTP"),
        (
            full_size.QWEN,
            {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "64Gi"}}},
            "n-gram table take 95",
        ),
    ],
)
def test_what_the_model_rules_out_is_refused_with_no_size_of_a_device(hub, config, spec, words):
    hub.files["config.json"] = json.dumps(config).encode()
    assert re.search(words, refusal(hub, spec).message)


def test_the_operator_leaves_a_close_call_to_the_engine(hub):
    assert plan(GPU, "--gpu-memory", "17Gi").exit_code == 1
    assert refusal(hub, GPU, 17 * GIB) is None


def test_the_plan_and_the_operator_size_the_overridden_model(hub):
    halved = GPU | {"engine": {"hfOverrides": {"num_hidden_layers": 18}}}
    assert [plan(spec, "--gpu-memory", "15Gi").exit_code for spec in (GPU, halved)] == [1, 0]
    assert [refusal(hub, spec, 15 * GIB) is None for spec in (GPU, halved, GPU)] == [False, True, False]


def test_an_unknown_fit_does_not_block(hub, monkeypatch):
    assert refusal(hub, GPU, gpu_memory=None) is None
    assert refusal(hub, {}) is None
    assert refusal(hub, GPU, GIB, commit=None) is None
    assert refusal(hub, GPU | {"model": {"source": "pvc://models"}}, GIB) is None
    assert refusal(hub, merged(ON_THE_HUB | GPU, {"model": {"mirror": f"{hub.url}/own"}}), GIB) is None
    for fault in [
        {"outage": True},
        {"token": "gated"},
        {"files": {"config.json": b'{"model_type": "newer"}'}},
    ]:
        model_hub._facts_cache.clear()
        with monkeypatch.context() as patch:
            for name, value in fault.items():
                patch.setattr(hub, name, value)
            assert refusal(hub, GPU, GIB) is None
    assert refusal(hub, GPU, GIB) is not None
