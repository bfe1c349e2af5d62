# SPDX-License-Identifier: Apache-2.0
"""A checkpoint that loads and passes its probes, but has one layer scrambled, never answers a user."""

import functools
import json
import shutil

import openai
import pytest

from hack.testcluster.node import Node
from tests.support.checkpoints import good_and_scrambled, scramble_one_layer, trained_chat_model
from tests.support.cluster import NO_DRAIN_DELAY, OPERATOR, operator_logs
from tests.support.waiting import eventually

KEY = "qualification-key"
DEVICE = "example.com/card"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    with good_and_scrambled(trained_chat_model(tmp_path_factory.mktemp("trained"))) as folders:
        yield folders


@pytest.fixture(scope="module")
def deploy(privileged_namespace):
    privileged_namespace.set_secret("keys", keys=KEY)
    return functools.partial(
        privileged_namespace.deploy,
        engine={"maxSequences": 8},
        kvCache={"blocks": 64},
        auth={"secretRef": {"name": "keys", "key": "keys"}},
    )


@pytest.fixture(scope="module")
def model(deploy, checkpoints):
    """A tiny model, whose gates take a twentieth of SmolLM2's time."""
    Node(1).advertise(DEVICE, 2)
    deployed = deploy(
        "proven",
        model={"source": f"file://{checkpoints['good']}"},
        resources={"limits": {DEVICE: 1}},
        qualification={"enabled": True, "ceilings": {"bitsPerByte": 1000}},
    )
    yield deployed
    deployed.delete()


@pytest.fixture(scope="module")
def fingerprint(model):
    """A streamed request whose log-probabilities tell which weights answered it."""
    model.wait_until_settled()
    client = model.client(KEY)

    def request():
        stream = client.completions.create(
            model=model.name, prompt="Horses eat", max_tokens=2, temperature=0, logprobs=0, stream=True
        )
        return sum(
            sum(chunk.choices[0].logprobs.token_logprobs) for chunk in stream if chunk.choices[0].logprobs
        )

    return request


def evidence_config_map(model, revision):
    return model.namespace.get("configmap", f"{revision}-evidence")


def test_a_first_revision_takes_no_traffic_until_it_is_qualified_across_an_operator_restart(deploy):
    """SmolLM2's gates last long enough to be interrupted, and it meets the default bounds."""
    model = deploy("first", qualification={"enabled": True}, server=NO_DRAIN_DELAY)
    revision = model.wait_for("Ready", "Qualifying")["targetRevision"]
    eventually(lambda: evidence_config_map(model, revision)["binaryData"])
    assert "hostler.dev/serving" not in model.pod()["metadata"]["labels"]
    OPERATOR.kubectl("delete", "pods", "--all")
    assert "no baseline or bound" in model.message("Qualified", "Qualified")
    assert model.wait_until_settled()["verdict"]["outcome"] == "Pass"
    assert KEY not in json.dumps([model.read(), evidence_config_map(model, revision)]) + operator_logs()
    model.delete()


def test_under_load_a_good_change_rolls_out_with_no_failed_request(model, fingerprint):
    good, old = fingerprint(), model.read()["status"]["currentRevision"]
    with model.under_load(fingerprint, pause=0.5) as results:
        model.change(server={"maxQueue": 99})
        status = model.wait_until_settled()
        eventually(lambda: len(model.children("pods")) == 1)
    assert results == pytest.approx([good] * max(5, len(results)), abs=1e-3)
    assert (status["verdict"]["outcome"], status["verdict"]["baseline"], status["previousRevision"]) == (
        "Pass",
        old,
        old,
    )


def test_under_load_a_scrambled_layer_is_caught_and_never_serves(model, fingerprint, checkpoints):
    good = fingerprint()
    with model.under_load(fingerprint, pause=0.5) as results:
        model.change(model={"source": f"file://{checkpoints['scrambled']}"})
        status = model.wait_for("Progressing", "RolledBack")
    assert results == pytest.approx([good] * max(5, len(results)), abs=1e-3)
    assert (status["reason"], status["verdict"]["gate"]) == ("QualificationFailed", "bitsPerByte")
    assert "Ready after" in evidence_config_map(model, status["targetRevision"])["data"]["log.txt"]
    screen = model.hostler("status")
    print(screen)
    assert "Fail (bitsPerByte)" in screen and "hostler promote proven" in screen
    assert "| Qualified | False | QualificationFailed |" in model.hostler("status", "--markdown")


def test_with_no_spare_device_it_waits_for_approval_and_the_old_revision_comes_back(model, fingerprint):
    good, pod = fingerprint(), eventually(model.pod)["metadata"]["uid"]
    eventually(lambda: len(model.children("pods")) == 1)
    Node(1).advertise(DEVICE, 1)
    model.change(rollout={"approval": "Manual"})
    assert "hostler approve proven" in model.message("Progressing", "AwaitingApproval")
    assert pod in [item["metadata"]["uid"] for item in model.pods()]
    with model.under_load(fingerprint, pause=0.5) as results:
        model.hostler("approve")
        status = model.wait_for("Progressing", "RolledBack")
        eventually(lambda: isinstance(results[-1], float))
    assert (status["verdict"]["gate"], status["readyReplicas"]) == ("bitsPerByte", 1)
    assert model.pod()["metadata"]["uid"] != pod
    answers = [result for result in results if not isinstance(result, openai.APIConnectionError)]
    assert answers == pytest.approx([good] * len(answers), abs=1e-3)


def test_a_promotion_overrides_the_verdict_and_a_rollback_undoes_it(model, fingerprint):
    good, before = fingerprint(), model.read()
    model.hostler("promote", "--reason", "To see the damage")
    assert "To see the damage. This overrides: The bitsPerByte gate" in model.message("Qualified", "Promoted")
    model.wait_until_settled()
    assert abs(fingerprint() - good) > 0.01

    model.hostler("rollback")
    eventually(lambda: model.read()["status"]["currentRevision"] == before["status"]["currentRevision"])
    model.wait_for("Progressing", "RolledBack")
    assert eventually(fingerprint) == pytest.approx(good, abs=1e-3)
    assert model.read()["spec"] == before["spec"]


def test_the_canary_takes_a_replica_out_of_service_until_it_is_right_again(model, fingerprint, checkpoints):
    good, weights = fingerprint(), checkpoints["good"] / "model.safetensors"
    mended = shutil.copy(weights, weights.with_suffix(".mended"))
    scramble_one_layer(weights)
    model.kill_engine()  # It loads the damaged file, and every probe passes.
    model.change(qualification={"canary": {"interval": "2s"}})
    assert "bitsPerByte" in model.fault("CanaryFailed")
    mended.replace(weights)
    assert model.read()["status"]["readyReplicas"] == 0
    model.namespace.remove("pods", "--selector=hostler.dev/deployment=proven")
    model.wait_for("Progressing", "RolledBack")  # The rollback of the last test still holds.
    assert eventually(fingerprint) == pytest.approx(good, abs=1e-3)
