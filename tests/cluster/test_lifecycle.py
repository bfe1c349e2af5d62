# SPDX-License-Identifier: Apache-2.0
"""One deployment's life. Each test leaves it settled and serving, but for the last."""

import json
import re
import time

import httpx
import pytest
import yaml

from hack.testcluster.commands import run
from hostler_api.defaults import Defaults
from hostler_api.deployment import InferenceDeployment
from hostler_operator.resources.access import POLICY_ANNOTATION
from hostler_operator.resources.comparison import first_difference
from hostler_operator.resources.rendering import render_objects
from tests.support.cluster import OPERATOR, active_operator, fake_core_env, install_chart, kill_9
from tests.support.models import smollm2
from tests.support.waiting import eventually

CHILD_KINDS = "statefulsets,pods,services,configmaps,controllerrevisions,pdb,pvc"


@pytest.fixture(scope="module")
def model(namespace):
    # With a claim to lend, a replica that is replaced keeps its slot and so its name.
    tiers = {"nvme": {"size": "64Mi"}}
    cache = {"size": "1Gi", "reclaimPolicy": "Delete"}
    deployed = namespace.deploy_fake("smollm2", model={"cache": cache}, kvCache=tiers)
    deployed.wait_until_settled()
    return deployed


def versions(model):
    items = [model.read(), *model.children(CHILD_KINDS)]
    return {(item["kind"], item["metadata"]["name"]): item["metadata"]["resourceVersion"] for item in items}


def count_requests(verb, resource=r"\w+"):
    pattern = rf'^apiserver_request_total{{.*resource="{resource}".*verb="{verb}".*}} (\d+)$'
    return sum(map(int, re.findall(pattern, run("kubectl", "get", "--raw=/metrics"), re.MULTILINE)))


def operator_metric(series):
    text = httpx.get(f"http://{active_operator()['status']['podIP']}:8081/metrics", trust_env=False).text
    return float(text.partition(f"\nhostler_operator_{series} ")[2].split()[0])


def test_it_answers_through_the_service(model):
    assert "Paris" in model.ask()
    assert model.read()["status"]["modelCommit"] == smollm2().name
    row = model.namespace.kubectl("get", "infd", model.name, "--no-headers").split()
    assert row[:6] == ["smollm2", "True", "Unknown", "1", "1", "Serving"]


def test_render_prints_the_objects_that_the_operator_made(model):
    defaults = Defaults.model_validate(
        yaml.safe_load(OPERATOR.get("configmap", "hostler")["data"]["defaults.yaml"])
    )
    model_commit = model.read()["status"]["modelCommit"]
    for wanted in render_objects(InferenceDeployment.model_validate(model.read()), defaults, "unused"):
        if wanted["kind"] == "Job":  # It is gone once the model is cached.
            continue
        live = model.namespace.get(wanted["kind"], wanted["metadata"]["name"])
        if wanted["kind"] == "ConfigMap":  # With no network, render cannot pin the commit.
            pin = f'"(revision|modelCommit)": "{model_commit}", '
            live["data"] = {
                key: re.sub(pin, lambda found: '"revision": "main", ' * (found[1] == "revision"), text)
                for key, text in live["data"].items()
            }
        if wanted["kind"] == "StatefulSet":  # Only the operator knows the deployment's internal token.
            annotations = live["spec"]["template"]["metadata"]["annotations"]
            policy = json.loads(annotations[POLICY_ANNOTATION])
            assert policy.pop("token")
            annotations[POLICY_ANNOTATION] = json.dumps(policy)
        if wanted["kind"] == "ControllerRevision":
            assert live["data"]["modelCommit"] == live["data"]["download"]["revision"] == model_commit
            live["data"]["download"]["revision"] = "main"
        assert first_difference(wanted, live) is None


def test_a_new_operator_with_a_new_engine_image_writes_only_the_offer(model):
    before = versions(model)
    install_chart(defaults={"pod": {"image": "localhost/hostler-engine:next"}})
    try:
        eventually(lambda: model.read()["status"]["availableImage"] == "localhost/hostler-engine:next")
    finally:
        install_chart()
    eventually(lambda: "availableImage" not in model.read()["status"])
    changed = {kind for (kind, name), version in versions(model).items() if before[kind, name] != version}
    assert changed == {"InferenceDeployment"}
    assert "Paris" in model.ask()


def test_a_settled_deployment_causes_no_writes(model):
    """An annotation wakes the operator, and its metrics show that a whole pass has run."""

    def wakes_without_a_write():
        applies, passes = count_requests("APPLY"), operator_metric('passes_total{outcome="done"}')
        for number in (1, 2):
            model.namespace.kubectl("annotate", "infd", model.name, f"woken={passes}.{number}", "--overwrite")
            eventually(lambda goal=passes + number: operator_metric('passes_total{outcome="done"}') >= goal)
        return count_requests("APPLY") == applies

    eventually(wakes_without_a_write, seconds=60)  # The vitals may yet follow the last request.


def test_the_idle_operator_stays_under_150_mb(model):
    status = OPERATOR.kubectl("exec", active_operator()["metadata"]["name"], "--", "cat", "/proc/1/status")
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024
    print(f"The operator's peak resident memory is {peak / 1e6:.0f} MB")
    assert peak < 150e6


@pytest.mark.parametrize("kind", ["services", "configmaps", "pdb", "statefulsets"])
def test_a_deleted_child_comes_back(model, kind):
    child = model.children(kind)[0]  # Of the ConfigMaps, that of the evidence comes second.
    model.namespace.remove(kind, child["metadata"]["name"])
    eventually(
        lambda: (
            model.namespace.get(kind, child["metadata"]["name"])["metadata"]["uid"]
            != child["metadata"]["uid"]
        )
    )
    model.wait_until_settled()
    assert "Paris" in model.ask()


def test_a_deleted_revision_comes_back_as_it_was(model):
    name = model.read()["status"]["currentRevision"]
    record = model.namespace.get("controllerrevision", name)["data"]
    model.namespace.remove("controllerrevision", name)
    assert eventually(lambda: model.namespace.get("controllerrevision", name))["data"] == record
    assert eventually(
        lambda: any("ControllerRevision" in message for message in model.events("DriftRepaired"))
    )


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("services", '[{"op": "add", "path": "/spec/selector/other", "value": "x"}]'),
        ("services", '[{"op": "replace", "path": "/spec/ports/0/port", "value": 9000}]'),
        ("configmaps", '[{"op": "replace", "path": "/data/engine.json", "value": "{}"}]'),
        (
            "statefulsets",
            '[{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "x"}]',
        ),
        ("statefulsets", '[{"op": "remove", "path": "/metadata/labels"}]'),
        ("pods", '[{"op": "remove", "path": "/metadata/labels/hostler.dev~1serving"}]'),
    ],
)
def test_an_edited_child_is_restored_without_a_restart(model, kind, edit):
    def essence():
        child = model.children(kind)[0]
        return child["metadata"]["name"], child["metadata"]["labels"], child.get("spec"), child.get("data")

    before, pod = essence(), model.pod()["metadata"]["uid"]
    model.namespace.kubectl("patch", kind, before[0], "--type=json", "--patch", edit)
    eventually(lambda: essence() == before, seconds=30)
    model.wait_until_settled()
    assert model.pod()["metadata"]["uid"] == pod


def test_it_scales_without_a_new_revision(model):
    first = model.pod()["metadata"]["uid"]
    model.namespace.kubectl("scale", "infd", model.name, "--replicas=2")
    assert model.wait_until_settled()["readyReplicas"] == 2
    scale = model.namespace.get("infd", model.name, "--subresource=scale")["status"]
    assert len(model.namespace.get("pods", "--selector", scale["selector"])) == scale["replicas"] == 2
    model.namespace.kubectl("scale", "infd", model.name, "--replicas=1")
    model.wait_until_settled()
    eventually(lambda: model.pod()["metadata"]["uid"] == first)


def test_the_standby_finishes_a_rollout_with_no_failed_request(model):
    active = active_operator()
    (standby,) = [
        pod for pod in OPERATOR.get("pods") if pod["metadata"]["name"] != active["metadata"]["name"]
    ]
    role = httpx.get(f"http://{standby['status']['podIP']}:8080/readyz", trust_env=False)
    assert role.raise_for_status().json() == {"role": "standby"}
    client, old = model.client(), model.read()["status"]["currentRevision"]
    with model.under_load(lambda: model.ask(client)) as answers:
        # The new replica loads slowly, so that the active operator dies in the middle of the rollout.
        model.change(model={"names": [model.name, "alias"]}, pod={"env": fake_core_env(load_seconds=5)})
        model.wait_for("Progressing", "RollingOut")
        kill_9(active)
        killed_at = time.monotonic()
        eventually(lambda: active_operator()["metadata"]["name"] == standby["metadata"]["name"], seconds=30)
        print(f"The standby took over after {time.monotonic() - killed_at:.0f} s")
        status = model.wait_until_settled()
        eventually(lambda: len(model.children("pods")) == 1)
    assert answers and [answer for answer in answers if "Paris" not in str(answer)] == []
    assert old != status["currentRevision"] == status["targetRevision"]
    assert "Paris" in model.ask(model="alias")
    assert operator_metric("leader") == 1
    lines = map(json.loads, OPERATOR.kubectl("logs", standby["metadata"]["name"]).splitlines())
    assert ("ReplicaStopped", model.name) in {(line.get("reason"), line.get("deployment")) for line in lines}


@pytest.mark.parametrize(
    ("change", "undo", "reason"),
    [
        ({"model": {"revision": "no-such-branch"}}, {"model": {"revision": None}}, "ModelNotFound"),
        ({"pod": {"labels": {"not a key": "a"}}}, {"pod": {"labels": None}}, "InvalidConfig"),
    ],
)
def test_a_change_that_fails_leaves_the_old_revision_serving(model, change, undo, reason):
    pod = model.pod()["metadata"]["uid"]
    model.change(**change)
    status = model.wait_for("Progressing", "RolledBack")
    assert (status["failedRevision"]["reason"], status["readyReplicas"]) == (reason, 1)
    assert eventually(lambda: model.events(reason))
    assert "Paris" in model.ask()
    model.change(**undo)
    assert "failedRevision" not in model.wait_until_settled()
    eventually(lambda: model.pod()["metadata"]["uid"] == pod)


def test_deleting_it_leaves_nothing_even_with_no_operator(model):
    OPERATOR.kubectl("scale", "deployment/hostler", "--replicas=0")
    try:
        eventually(lambda: not OPERATOR.get("pods"))
        model.delete()
        eventually(lambda: not model.children(CHILD_KINDS))
    finally:
        OPERATOR.kubectl("scale", "deployment/hostler", "--replicas=2")
        OPERATOR.kubectl("rollout", "status", "deployment/hostler")
