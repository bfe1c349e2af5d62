# SPDX-License-Identifier: Apache-2.0
"""Changes to a deployment on a full cluster, where another team's pod waits for its device."""

import json
import secrets
from contextlib import contextmanager

import pytest

from hack.testcluster.commands import ClusterError, run
from hack.testcluster.node import Node
from tests.support.checkpoints import on_every_node, tiny_chat_model
from tests.support.cluster import NO_DRAIN_DELAY, ONE_THREAD, fake_core_env
from tests.support.deployments import merged
from tests.support.gitops import argo_health, flux_health
from tests.support.waiting import eventually

DEVICE = "example.com/scarce"
START_SECONDS = 150
ENV = [{"name": "ROOT", "value": "/tmp/root"}, {"name": "HF_HOME", "value": "$(ROOT)/hub"}]


@pytest.fixture(scope="module")
def settings():
    Node(1).advertise(DEVICE, 1)
    Node(2).advertise(DEVICE, 0)
    with on_every_node() as folder:
        yield {
            "model": {"source": tiny_chat_model(folder / "tiny").as_uri()},
            "kvCache": {"nvme": {"size": "16Mi"}},
            "resources": {"limits": {DEVICE: 1}},
            "server": NO_DRAIN_DELAY,
            "engine": {"loadFormat": "Safetensors"},  # The check before a handover then opens the weights.
            "pod": {"env": ENV + fake_core_env()},
        }
    for node in (Node(1), Node(2)):
        node.advertise(DEVICE, 0)


@pytest.fixture(scope="module")
def deployed(privileged_namespace, settings):
    model = privileged_namespace.deploy_fake("tight", **settings)
    yield model
    model.namespace.kubectl("delete", "infd", "--all")


@pytest.fixture
def model(deployed):
    """Each test finds it serving, and all but `engine` is put back afterwards, which spares a rollout."""
    deployed.wait_for("Progressing", "Settled", START_SECONDS)
    eventually(lambda: complete(deployed), seconds=30)
    before = deployed.read()
    yield deployed
    apply_again(deployed, merged(before, {"spec": {"engine": deployed.read()["spec"]["engine"]}}))


@pytest.fixture(scope="module")
def rival(namespace, deployed):
    """Within the block, a pod of another namespace waits for a device, at the head of the queue."""
    priority = f"first-{namespace.name}"
    run("kubectl", "create", "priorityclass", priority, "--value=1000", "--preemption-policy=Never")

    @contextmanager
    def waiting():
        name, engine = f"rival-{secrets.token_hex(2)}", deployed.pods()[0]["spec"]
        container = {key: engine["containers"][0][key] for key in ("name", "image", "securityContext")}
        spec = {
            "containers": [container | {"command": ["sleep", "999"], "resources": {"limits": {DEVICE: 1}}}],
            "priorityClassName": priority,
            "securityContext": engine["securityContext"],
            "terminationGracePeriodSeconds": 0,
        }
        namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})

        def has_a_node():
            return "nodeName" in namespace.get("pod", name)["spec"]

        try:
            yield has_a_node
            assert not has_a_node()
        finally:
            namespace.kubectl("delete", "pod", name)

    yield waiting
    run("kubectl", "delete", "priorityclass", priority)


def complete(model):
    answer = model.client().completions.create(model=model.name, prompt=[100, 101], max_tokens=2)
    return answer.usage.prompt_tokens


def apply_again(model, document):
    kept = {"apiVersion": document["apiVersion"], "kind": document["kind"], "spec": document["spec"]}
    if model.namespace.get("infd", f"--field-selector=metadata.name={model.name}"):
        patch = [{"op": "replace", "path": "/spec", "value": document["spec"]}]
        model.namespace.kubectl("patch", "infd", model.name, "--type=json", "--patch", json.dumps(patch))
    else:
        model.namespace.apply(kept | {"metadata": {"name": model.name}})


def containers(model):
    """What stays the same only if nothing restarts."""
    return [
        item.get("containerID") for pod in model.pods() for item in pod["status"].get("containerStatuses", [])
    ]


def reaches(model, reason, unless):
    """Waits for this reason of Progressing, but no longer once `unless` holds."""
    eventually(lambda: unless() or model.wait_for("Progressing", reason, 0), START_SECONDS)
    assert not unless()
    return model.read()["status"]


def test_variables_keep_the_users_order(model):
    printed = model.namespace.kubectl("exec", model.pod()["metadata"]["name"], "--", "printenv", "HF_HOME")
    assert printed.strip() == "/tmp/root/hub"


def test_labels_and_annotations_change_in_place(model, rival):
    def metadata():
        (replica,) = model.children("statefulsets")
        both = [model.pod()["metadata"], replica["spec"]["template"]["metadata"]]
        return [(item["labels"].get("team"), item.get("annotations", {}).get("note")) for item in both]

    before = containers(model)
    with rival() as has_a_node:
        for team, note in [("a", "first"), ("b", None), (None, None)]:
            model.change(pod={"labels": {"team": team}, "annotations": {"note": note}})
            reaches(model, "Settled", unless=has_a_node)
            eventually(lambda wanted=(team, note): metadata() == [wanted] * 2, seconds=20)
    assert containers(model) == before


def fails_with_no_lost_request(model, /, **change):
    """Returns the reason."""
    before = containers(model)
    with model.under_load(lambda: complete(model), pause=0.5) as answers:
        model.change(**change)
        status = reaches(model, "RolledBack", unless=lambda: any(answer != 2 for answer in answers))
    assert answers and set(answers) == {2}
    eventually(lambda: containers(model) == before, seconds=20)
    return status["failedRevision"]["reason"]


def test_a_typo_in_the_image_costs_no_request(model):
    typo = {"pod": {"image": "localhost/hostler-enigne:dev"}, "rollout": {"stallTimeout": "10s"}}
    assert fails_with_no_lost_request(model, **typo) == "ImagePullFailed"


def test_the_wrong_folder_costs_no_request(model, settings):
    parent = settings["model"]["source"].rpartition("/")[0]
    assert fails_with_no_lost_request(model, model={"source": parent}) == "ModelNotFound"


def test_what_the_cluster_would_refuse_waits_for_approval_even_under_stop_first(model):
    before = containers(model)
    limits = {"limits": [{"type": "Container", "max": {"memory": "3Gi"}}]}
    model.namespace.apply(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}, "spec": limits}
    )
    try:
        model.change(resources={"limits": {"memory": "4Gi"}}, rollout={"strategy": "StopFirst"})
        assert "maximum memory usage" in model.message("Progressing", "AwaitingApproval", 30)
        assert containers(model) == before
        model.change(resources={"limits": {"memory": "3Gi"}})
    finally:
        model.namespace.kubectl("delete", "limitrange", "small")


def test_orphans_are_taken_back_with_no_restart(model):
    document, before = model.read(), containers(model)
    kinds = "statefulsets,services,configmaps,pdb,pvc"
    uids = {item["metadata"]["uid"] for item in model.children(kinds)}
    model.namespace.kubectl("delete", "infd", model.name, "--cascade=orphan")
    apply_again(model, document)
    try:
        status = model.wait_for("Progressing", "Settled", 30)
    except AssertionError:  # The next tests need a deployment.
        model.namespace.kubectl("delete", f"{kinds},controllerrevisions", "--all", "--wait=false")
        raise
    assert (status["currentRevision"], containers(model)) == (document["status"]["currentRevision"], before)
    owners = {item["metadata"]["uid"]: item["metadata"]["ownerReferences"] for item in model.children(kinds)}
    assert owners.keys() == uids
    assert {owner["uid"] for (owner,) in owners.values()} == {model.read()["metadata"]["uid"]}


def test_a_setting_rolls_out_and_a_failure_rolls_back_with_the_device_kept(model, rival):
    with rival() as has_a_node:
        model.change(engine={"maxSequences": 3})
        good = reaches(model, "Settled", unless=has_a_node)["currentRevision"]
        assert eventually(lambda: complete(model), seconds=30)
        model.change(pod={"startupTimeout": "1s", "env": ENV + fake_core_env(load_seconds=60)})
        status = reaches(model, "RolledBack", unless=has_a_node)
        assert (status["failedRevision"]["reason"], status["currentRevision"]) == ("StartupTimedOut", good)
        assert eventually(lambda: complete(model), seconds=30)
        eventually(lambda: not model.namespace.get("pods", "--selector=hostler.dev/handover"), seconds=20)


def test_a_rollback_shows_and_loses_no_claim(model):
    old = model.read()["status"]["currentRevision"]
    model.change(kvCache={"nvme": {"size": "32Mi"}})
    model.wait_for("Progressing", "Settled", START_SECONDS)
    (claim,) = eventually(lambda: len(claims := model.children("pvc")) == 1 and claims)
    model.hostler("rollback")
    eventually(lambda: model.read()["status"]["currentRevision"] == old, START_SECONDS)
    assert "though the spec asks for" in model.fault("RolledBack", 10)
    assert "RolledBack" in model.namespace.kubectl("get", "infd", model.name)
    assert (argo_health(model.read()), flux_health(model.read())) == ("Degraded", "failed")
    assert any(old in message for message in model.events("RolledBack"))
    kept = model.namespace.get("pvc", claim["metadata"]["name"])["metadata"]
    assert (kept["uid"], kept.get("deletionTimestamp")) == (claim["metadata"]["uid"], None)


def test_the_second_drain_waits(model):
    def drain(node, seconds):
        selector = f"--pod-selector=hostler.dev/deployment={model.name}"
        run("kubectl", "drain", node, selector, "--delete-emptydir-data", f"--timeout={seconds}s")

    Node(2).advertise(DEVICE, 1)
    model.change(replicas=2)
    model.wait_for("Progressing", "Settled", START_SECONDS)
    try:
        drain("node2", seconds=60)
        model.fault("Unschedulable", 30)
        with pytest.raises(ClusterError, match="disruption budget"):
            drain("node1", seconds=7)
        assert complete(model)
    finally:
        run("kubectl", "uncordon", "node1", "node2")


def test_a_group_keeps_both_of_its_nodes(deployed, rival):
    Node(2).advertise(DEVICE, 1)
    deployed.change(replicas=0)
    # Only real cores form a group.
    deployed.change(parallelism={"pipeline": 2, "nodes": 2}, pod={"env": [*ENV, ONE_THREAD]})
    eventually(lambda: not deployed.children("pods"), seconds=60)
    deployed.change(replicas=1)
    deployed.wait_for("Progressing", "Settled", START_SECONDS)
    document = deployed.read()
    deployed.namespace.kubectl("delete", "infd", deployed.name, "--cascade=orphan")
    with rival() as has_a_node:
        # The edit arrives with the adoption, and the StatefulSet's claim templates name the earlier owner.
        apply_again(deployed, merged(document, {"spec": {"server": {"maxQueue": 9}}}))
        status = reaches(deployed, "Settled", unless=has_a_node)
    assert status["previousRevision"] == document["status"]["currentRevision"]
    assert eventually(lambda: complete(deployed), seconds=30)
