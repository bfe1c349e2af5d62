# SPDX-License-Identifier: Apache-2.0
"""What `helm upgrade` and `helm uninstall` do."""

import json

import pytest

from hack.testcluster.commands import run, succeeds
from tests.support.cluster import OPERATOR, install_chart

CRD = "crd/inferencedeployments.hostler.dev"


@pytest.fixture(autouse=True)
def _restore_the_release():
    yield
    install_chart()


def operator_may(*request):
    return succeeds("kubectl", "auth", "can-i", "--as=system:serviceaccount:hostler:hostler", *request)


def test_for_listed_namespaces_a_role_is_enough(namespace, privileged_namespace):
    install_chart(namespaces=[namespace.name])
    assert operator_may("list", "pods", "--namespace", namespace.name)
    assert not operator_may("list", "pods", "--namespace", privileged_namespace.name)
    assert not operator_may("get", "secrets", "--namespace", namespace.name)
    unwatched = privileged_namespace.deploy("unwatched", replicas=0)
    watched = namespace.deploy("watched", pod={"nodeSelector": {"pool": "absent"}})
    watched.fault("Unschedulable")
    assert "status" not in unwatched.read()
    assert "orbidden" not in OPERATOR.kubectl("logs", "deployment/hostler")


def test_uninstall_keeps_the_crd_and_a_new_release_updates_it(namespace):
    kept = namespace.deploy("kept", replicas=0)
    kept.wait_for("Ready", "ScaledToZero")
    run("helm", "uninstall", "hostler", "--namespace", OPERATOR.name, "--wait")
    assert len(kept.children("services")) == 1

    older = [{"op": "remove", "path": "/spec/names/shortNames"}]
    run("kubectl", "patch", CRD, "--type=json", "--patch", json.dumps(older))
    install_chart()
    assert run("kubectl", "get", CRD, "--output=jsonpath={.spec.names.shortNames[0]}") == "infd"
