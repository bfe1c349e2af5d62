# SPDX-License-Identifier: Apache-2.0
"""The gates on a real model: behind `hostler serve`, with one layer scrambled, and in a server not ours."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from hostler_api.metrics import Metric
from hostler_operator.qualify.evidence import Evidence
from tests.support.chat_models import chat_model
from tests.support.deployments import manifest
from tests.support.engine_process import eventually, sample
from tests.support.models import smollm2

pytestmark = pytest.mark.slow

HOSTLER = [sys.executable, "-m", "hostler_operator"]


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HOSTLER_API_KEY", raising=False)


@contextmanager
def running(*command):
    """Yields the process, and a client of the port that it was given."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as http,
    ):
        try:
            yield process, http
        finally:
            process.terminate()


def opens(process, http, path="/ready"):
    """Whether the port answered before the process ended."""

    def answers():
        try:
            return http.get(path).is_success
        except httpx.TransportError:
            return False

    eventually(lambda: process.poll() is not None or answers(), 500)
    return process.poll() is None


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    out = tmp_path_factory.mktemp("good") / "good.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOSTLER_API_KEY", "first-key\nsecond-key")
        with running(*HOSTLER, "serve", smollm2(), "--out", out) as (process, http):
            assert opens(process, http, "/health") and out.exists()  # so the gates came before the port
            steps = sample(http, Metric.STEPS.exported)
    assert process.returncode == 0
    return out, steps


def test_serve_runs_every_default_gate_within_the_budget(good):
    evidence = Evidence.parse(good[0].read_bytes())
    assert not {"failed", "skipped"} & {gate.status for gate in evidence.gates}
    assert evidence.prompt_tokens < 5000 and good[1] < 400
    assert evidence.gate("factual").score == 1 and 0.8 < evidence.gate("bitsPerByte").score < 1.2
    assert evidence.subject.weights and evidence.subject.routes


def test_a_scrambled_layer_never_gets_the_port(good, tmp_path, capfd):
    model = shutil.copytree(smollm2(), tmp_path / "model")
    weights, chance = load_file(model / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if ".layers.14." in name and weight.ndim == 2:
            weights[name] = weight.flatten()[torch.randperm(weight.numel(), generator=chance)].view_as(weight)
    save_file(weights, model / "model.safetensors")
    with running(*HOSTLER, "serve", model, "--baseline", good[0]) as (process, http):
        assert not opens(process, http, "/health")
    assert process.returncode == 1
    assert "The port stays closed. The bitsPerByte gate failed: it rose" in capfd.readouterr().err


def test_transformers_serve_passes_with_skips_and_pairs_with_ours(good, tmp_path):
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", smollm2()]
    out, gates = tmp_path / "theirs.json", ["aliases", "bitsPerByte", "factual", "strictJson", "audit"]
    with running(*serve, "--device", "cpu", "--dtype", "float32") as (process, http):
        assert opens(process, http, "/health")
        options = [f"--gate={gate}" for gate in gates]
        subprocess.run([*HOSTLER, "verify", str(http.base_url), "--out", out, *options], check=True)
    statuses = [gate.status for gate in Evidence.parse(out.read_bytes()).gates]
    assert statuses == ["passed", "skipped", "scored", "skipped", "skipped"]
    paired = subprocess.run(
        [*HOSTLER, "compare", out, good[0]], check=True, stdout=subprocess.PIPE, text=True
    )
    assert "baseline 8 of 8; 8 of 8 identical" in paired.stdout


@pytest.fixture
def dummy(tmp_path):
    spec = manifest(
        model={"source": chat_model(tmp_path / "model", "qwen").as_uri()}, engine={"loadFormat": "Dummy"}
    )
    (tmp_path / "dummy.yaml").write_text(json.dumps(spec))
    return [*HOSTLER, "serve", "-f", tmp_path / "dummy.yaml"]


def test_random_weights_qualify_and_the_engine_ends_with_its_parent(dummy):
    with running(*dummy) as (process, http):
        assert opens(process, http)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    eventually(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_ctrl_c_before_the_port_opens_leaves_nothing(dummy):
    with running(*dummy) as (process, _):
        children = eventually(lambda: len(found := psutil.Process(process.pid).children(True)) > 1 and found)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert not any(child.is_running() for child in children)


def test_a_port_that_is_taken_is_refused_before_the_engine_starts(dummy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = subprocess.run([*dummy, "--port", str(taken.getsockname()[1])], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("hostler: Cannot listen on 127.0.0.1")
