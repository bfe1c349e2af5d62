# SPDX-License-Identifier: Apache-2.0
"""Edits and requests that must restart nothing, and lose nothing."""

import copy

import pytest

from hostler_operator.kube.client import ApiError
from hostler_operator.resources.access import POLICY_ANNOTATION
from hostler_operator.resources.metadata import Owner, name_of
from hostler_operator.resources.pod_settings import merge_env
from hostler_operator.resources.revision import revision_name
from tests.support.deployments import deployment
from tests.support.object_store import READY, Store

FROM_LABEL = {"name": "TEAM", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['team']"}}}


def labels(store, key):
    (replica,), (pod,) = store.all("statefulsets"), store.all("pods")
    return [item["metadata"]["labels"].get(key) for item in (replica["spec"]["template"], pod)]


def conditions(store):
    return {
        item["type"]: (item["status"], item["reason"]) for item in store.deployment["status"]["conditions"]
    }


def test_labels_are_added_changed_and_removed_in_place():
    store = Store(pod={"labels": {"team": "a"}}).settle()
    for wanted in ({"team": "b", "tier": "gold"}, {"tier": "gold"}, {"team": "a"}, {}):
        store.deployment["spec"]["pod"]["labels"] = wanted
        store.reconcile()
        assert [labels(store, key) for key in ("team", "tier")] == [
            [wanted.get("team")] * 2,
            [wanted.get("tier")] * 2,
        ]
        assert (len(store.all("controllerrevisions")), store.reconcile()) == (1, [])


def test_a_revision_keeps_its_edited_labels_while_the_next_one_rolls_out():
    store = Store().settle()
    store.deployment["spec"]["pod"] = {"labels": {"team": "a"}}
    store.reconcile()
    store.deployment["spec"] |= {"pod": {"labels": {"team": "b"}}, "engine": {"maxSequences": 2}}
    store.reconcile()
    templates = [item["spec"]["template"] for item in store.all("statefulsets")]
    assert [item["metadata"]["labels"]["team"] for item in templates] == ["a", "b"]


@pytest.mark.parametrize(
    ("before", "edit"),
    [({}, {"not a key": "a"}), ({"env": [FROM_LABEL]}, {"team": "a"})],
    ids=["a bad key", "a label that a variable reads"],
)
def test_what_a_running_pod_cannot_take_makes_a_revision(before, edit):
    store = Store(pod=before).settle()
    store.deployment["spec"]["pod"]["labels"] = edit
    store.reconcile()
    assert len(store.all("controllerrevisions")) == 2
    assert not edit.keys() & store.all("pods")[0]["metadata"]["labels"].keys()


def test_an_annotation_that_the_chart_forbids_never_reaches_a_pod():
    store = Store().settle()
    store.deployment["spec"]["pod"] = {"annotations": {"example.com/role": "admin"}}
    store.reconcile()
    assert conditions(store)["Degraded"] == ("True", "PodRefused")
    assert "admin" not in str([store.all("pods"), store.all("statefulsets")])


def test_a_rollback_is_degraded_and_keeps_the_claim_of_the_spec():
    def roll():
        store.reconcile()
        store.start_pods(READY)
        for _ in range(3):
            store.reconcile()
        (replica,) = store.all("statefulsets")
        for key in [key for key in store.objects if key[0] == "pods"]:
            if not key[1].startswith(replica["metadata"]["name"]):
                del store.objects[key]
        for claim in store.all("persistentvolumeclaims"):
            claim["status"]["phase"] = "Bound"
        store.reconcile()
        return store.deployment["status"]["currentRevision"]

    store = Store(kvCache={"nvme": {"size": "1Gi"}}).settle()
    old = store.deployment["status"]["currentRevision"]
    store.deployment["spec"]["kvCache"]["nvme"]["size"] = "2Gi"
    new = roll()
    (claim,) = store.all("persistentvolumeclaims")
    request = {"hostler.dev/rollback-from": f"{new}@1", "hostler.dev/rollback-to": old}
    store.deployment["metadata"]["annotations"] = request
    assert roll() == old
    assert (
        conditions(store)["Degraded"]
        == ("True", "RolledBack")
        == ("True", store.deployment["status"]["reason"])
    )
    assert claim in store.all("persistentvolumeclaims")
    store.deployment["spec"]["kvCache"]["nvme"]["size"] = "1Gi"
    store.reconcile()
    assert conditions(store)["Degraded"] == ("False", "Healthy")
    assert claim not in store.all("persistentvolumeclaims")


def orphan_children(store, manager="hostler"):
    """As a deletion with --cascade=orphan does, and then an apply."""
    for (plural, _), item in store.objects.items():
        if plural not in ("pods", "events"):
            item["metadata"].pop("ownerReferences", None)
            item["metadata"]["managedFields"] = [{"manager": manager}]
    store.deployment["metadata"]["uid"] = "another"
    store.deployment["status"] = {}


@pytest.mark.parametrize(("manager", "reason"), [("hostler", "Serving"), ("kubectl", "NameConflict")])
def test_only_what_the_operator_wrote_is_adopted(manager, reason):
    store = Store().settle()
    orphan_children(store, manager)
    before = copy.deepcopy(store.all("pods"))
    store.reconcile()
    assert store.deployment["status"]["reason"] == reason
    (pod,) = store.all("pods")
    assert [(each["metadata"]["uid"], each["spec"]) for each in before] == [
        (pod["metadata"]["uid"], pod["spec"])
    ]
    new_token = Owner("demo", "team", "another").token
    assert (new_token in pod["metadata"]["annotations"][POLICY_ANNOTATION]) == (manager == "hostler")


def test_a_claim_that_kubernetes_made_for_a_group_is_adopted_with_it():
    store = Store(parallelism={"pipeline": 2, "nodes": 2}, kvCache={"nvme": {"size": "1Gi"}})
    store.reconcile()
    orphan_children(store)
    made, other = store.all("persistentvolumeclaims")
    made["metadata"]["managedFields"] = [{"manager": "kube-controller-manager"}]
    store._put("persistentvolumeclaims", "copied-0", made)
    store.reconcile()
    owners = {
        name_of(claim): [reference["uid"] for reference in claim["metadata"].get("ownerReferences", [])]
        for claim in store.all("persistentvolumeclaims")
    }
    assert owners == {name_of(made): ["another"], name_of(other): ["another"], "copied-0": []}


class DeletedDuringAReconcile(Store):
    changes = None

    def _answer(self, method, body, plural, name=None):
        answer = copy.deepcopy(super()._answer(method, body, plural, name))
        if self.changes and plural == "inferencedeployments":
            uid = self.deployment["metadata"]["uid"]
            orphan_children(self)
            self.deployment["metadata"] |= {"uid": uid} | self.changes
        return answer


@pytest.mark.parametrize("changes", [{"deletionTimestamp": "2100-01-01T00:00:00Z"}, {"uid": "a namesake"}])
def test_a_deployment_does_not_take_back_what_its_own_deletion_frees(changes):
    store = DeletedDuringAReconcile().settle()
    store.changes = changes
    earlier = len(store.requests)
    with pytest.raises(ApiError, match="deleted during") as raised:
        store.reconcile()
    assert raised.value.is_cured_by_retry
    assert {method for method, _ in store.requests[earlier:]} == {"GET"}


def test_an_orphaned_route_goes_if_the_new_manifest_names_no_gateway():
    store = Store(routing={"gateway": {"name": "edge", "allowUnauthenticated": True}}).settle()
    assert len(store.all("httproutes")) == 1
    orphan_children(store)
    del store.deployment["spec"]["routing"]
    store.reconcile()
    assert (store.deployment["status"]["reason"], store.all("httproutes")) == ("Serving", [])


def test_a_revisions_name_still_hashes_its_labels():
    assert revision_name(deployment(pod={"labels": {"team": "a"}})) == "demo-7e4d0f4"


@pytest.mark.parametrize(
    ("defaults", "own", "expected"),
    [
        ("B=0 C=0", "A=1 B=$(A)", "C A B"),
        ("A=0 B=0", "B=1 A=$(B)", "B A"),
        ("A=0 B=$(A) C=$(B) D=0", "X=1 A=$(X) Y=$(C)", "D X A B C Y"),
        ("A=0 B=$$(A)", "A=1", "B A"),
        ("A=$(B) B=$(A)", "", "A B"),
    ],
)
def test_each_variable_comes_after_those_that_it_refers_to(defaults, own, expected):
    def variables(text):
        return [dict(zip(("name", "value"), pair.split("="), strict=True)) for pair in text.split()]

    assert [item["name"] for item in merge_env(variables(defaults), variables(own))] == expected.split()
