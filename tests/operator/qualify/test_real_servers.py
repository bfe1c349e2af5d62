# SPDX-License-Identifier: Apache-2.0
"""The gates on a real model: behind `hostler serve`, with one layer scrambled, and in a server not ours."""

import asyncio
import json
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from hostler_api.metrics import Metric
from hostler_api.models.registry import describe
from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.cli import app
from hostler_operator.qualify.evidence import Evidence
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.transport import Endpoint
from hostler_operator.qualify.verdict import judge
from tests.support.chat_models import chat_model
from tests.support.checkpoints import scramble_one_layer, trained_chat_model
from tests.support.deployments import manifest
from tests.support.engine_process import eventually, sample
from tests.support.forked_server import forked_server
from tests.support.miniature import BOUNDS
from tests.support.models import smollm2

pytestmark = pytest.mark.slow

HOSTLER = [sys.executable, "-m", "hostler_operator"]
RELEASED = Path(__file__).parents[1] / "stored/evidence-1-smollm2.json"


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HOSTLER_API_KEY", raising=False)


def output_of(*arguments):
    """Runs a command that must succeed, in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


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
    assert [gate.name for gate in evidence.gates if gate.status in ("failed", "skipped")] == ["longPassage"]
    assert evidence.prompt_tokens < 6000 and good[1] < 400
    assert evidence.gate("factual").score == 1 and 0.8 < evidence.gate("bitsPerByte").score < 1.2
    assert evidence.subject.weights and evidence.subject.routes and evidence.subject.context


def test_a_record_of_the_first_release_is_a_baseline(good):
    assert "0.00% on the passages; of 33 items" in output_of("compare", RELEASED, good[0])


def evidence_of(model, folder, settings, gates=None):
    with forked_server(model, folder) as server:
        return asyncio.run(qualify(Endpoint(server.url), Suite(settings), gates=gates))


def test_one_layer_without_its_attention_fails_against_the_baseline(good, tmp_path):
    model = shutil.copytree(smollm2(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.15.self_attn.o_proj.weight"].zero_()
    save_file(weights, model / "model.safetensors")
    settings = QualificationSettings()
    damaged = evidence_of(model, tmp_path, settings, gates=["bitsPerByte"])
    verdict = judge(damaged, Evidence.parse(good[0].read_bytes()), settings)
    assert "The bitsPerByte gate failed: bits per byte rose" in verdict.message


def test_a_model_that_is_worse_than_its_baseline_never_gets_the_port(tmp_path, capfd):
    model = trained_chat_model(tmp_path / "model")
    baseline = evidence_of(model, tmp_path, QualificationSettings.model_validate(BOUNDS))
    (tmp_path / "baseline.json").write_text(baseline.to_json())
    scramble_one_layer(model / "model.safetensors")
    spec = manifest(model={"source": model.as_uri()}, qualification=BOUNDS)
    (tmp_path / "damaged.yaml").write_text(json.dumps(spec))
    options = ["-f", tmp_path / "damaged.yaml", "--baseline", tmp_path / "baseline.json"]
    with running(*HOSTLER, "serve", *options) as (process, http):
        assert not opens(process, http, "/health")
    assert process.returncode == 1
    assert "The port stays closed. The bitsPerByte gate failed: bits per byte rose" in capfd.readouterr().err


def test_transformers_serve_passes_with_skips_and_pairs_with_ours(good, tmp_path):
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", smollm2()]
    out, gates = tmp_path / "theirs.json", ["aliases", "bitsPerByte", "factual", "strictJson", "audit"]
    with running(*serve, "--device", "cpu", "--dtype", "float32") as (process, http):
        assert opens(process, http, "/health")
        options = [f"--gate={gate}" for gate in gates]
        output_of("verify", http.base_url, "--out", out, *options)
    statuses = [gate.status for gate in Evidence.parse(out.read_bytes()).gates]
    assert statuses == ["passed", "skipped", "scored", "skipped", "skipped"]
    assert "baseline 8 of 8; 8 of 8 identical" in output_of("compare", out, good[0])


@pytest.fixture
def dummy(tmp_path):
    spec = manifest(
        model={"source": chat_model(tmp_path / "model", "qwen").as_uri()},
        engine={"loadFormat": "Dummy"},
        qualification={"ceilings": {"bitsPerByte": 1000}},
    )
    (tmp_path / "dummy.yaml").write_text(json.dumps(spec))
    return [*HOSTLER, "serve", "-f", tmp_path / "dummy.yaml"]


@pytest.mark.parametrize(
    ("removed", "words"),
    [([], "over the default of ceilings.bitsPerByte"), (["tokenizer.json"], "nothing is proven")],
)
def test_random_weights_or_a_folder_with_no_tokenizer_never_get_the_port(dummy, removed, words, capfd):
    document = json.loads(dummy[-1].read_text())
    del document["spec"]["qualification"]
    dummy[-1].write_text(json.dumps(document))
    for name in removed:
        (dummy[-1].parent / "model" / name).unlink()
    with running(*dummy) as (process, http):
        assert not opens(process, http, "/health")
    assert process.returncode == 1 and words in capfd.readouterr().err


def test_new_rope_settings_are_refused_until_a_long_passage_has_judged_them(good):
    config = json.loads((smollm2() / "config.json").read_text())
    before = Evidence.parse(good[0].read_bytes())
    assert before.subject.positions == describe(config).positions_digest
    halved = describe(config | {"rope_theta": config["rope_theta"] / 2}).positions_digest
    now = before.model_copy(update={"subject": before.subject.model_copy(update={"positions": halved})})
    assert "only a long passage can judge" in judge(now, before, QualificationSettings()).message


def test_random_weights_qualify_under_a_high_ceiling_and_the_engine_ends_with_its_parent(dummy):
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
