# SPDX-License-Identifier: Apache-2.0
"""What `helm upgrade` and `helm uninstall` do."""

import shutil

import pytest

from hack.generated import CHART
from hack.testcluster.commands import run, succeeds
from tests.support.cluster import OPERATOR, install_chart, operator_logs

CRD = "crd/inferencedeployments.hostler.dev"


@pytest.fixture(scope="module", autouse=True)
def _restore_the_release(cluster):
    yield
    install_chart()


def operator_may(*request):
    return succeeds("kubectl", "auth", "can-i", "--as=system:serviceaccount:hostler:hostler", *request)


def test_for_listed_namespaces_a_role_is_enough(namespace, privileged_namespace):
    install_chart(namespaces=[namespace.name])
    assert operator_may("list", "pods", "--namespace", namespace.name)
    assert not operator_may("list", "pods", "--namespace", privileged_namespace.name)
    assert not operator_may("list", "secrets", "--namespace", namespace.name)
    unwatched = privileged_namespace.deploy("unwatched", replicas=0)
    watched = namespace.deploy("watched", pod={"nodeSelector": {"pool": "absent"}})
    watched.fault("Unschedulable")
    assert "status" not in unwatched.read()
    assert "orbidden" not in operator_logs()


def test_an_upgrade_updates_the_crd(tmp_path):
    older = shutil.copytree(CHART, tmp_path / "chart")
    crd = older / "files/inferencedeployments.yaml"
    crd.write_text(crd.read_text().replace("warmSlot:", "olderField:"))
    install_chart(older)
    assert "warmSlot" not in run("kubectl", "get", CRD, "--output=yaml")
    install_chart()
    assert "warmSlot" in run("kubectl", "get", CRD, "--output=yaml")


def test_uninstall_keeps_the_crd_and_the_deployments(namespace):
    kept = namespace.deploy("kept", replicas=0)
    kept.wait_for("Ready", "ScaledToZero")
    run("helm", "uninstall", "hostler", "--namespace", OPERATOR.name, "--wait")
    assert not OPERATOR.get("deployments")
    assert "deletionTimestamp" not in kept.read()["metadata"]
    assert len(kept.children("services")) == 1
