# SPDX-License-Identifier: Apache-2.0
import json

import pytest
import yaml

from hack.testcluster.commands import ClusterError, run
from tests.support.deployments import BAD_MANIFESTS, CHECKOUT, GOOD_MANIFESTS, manifest

EXAMPLES = [yaml.safe_load(path.read_text()) for path in sorted(CHECKOUT.glob("examples/*.yaml"))]


def submit(namespace, document):
    """The request that `kubectl apply` ends in, without the discovery that takes most of its time."""
    path = f"/apis/hostler.dev/v1alpha1/namespaces/{namespace.name}/inferencedeployments"
    query = "dryRun=All&fieldValidation=Strict"
    return run("kubectl", "create", "--raw", f"{path}?{query}", "--filename=-", stdin=json.dumps(document))


@pytest.mark.parametrize(("field", "document"), BAD_MANIFESTS, ids=[field for field, _ in BAD_MANIFESTS])
def test_the_api_server_refuses_what_the_cli_refuses_and_names_the_field(namespace, field, document):
    with pytest.raises(ClusterError) as refusal:
        submit(namespace, document)
    assert field in str(refusal.value)


@pytest.mark.parametrize("document", GOOD_MANIFESTS)
def test_the_api_server_accepts_what_the_cli_accepts(namespace, document):
    assert json.loads(submit(namespace, document))["metadata"]["uid"]


@pytest.mark.parametrize("document", EXAMPLES)
def test_kubectl_applies_every_example(namespace, document):
    assert "created (server dry run)" in namespace.apply(document, "--dry-run=server")


def test_only_replicas_is_filled_in(namespace):
    stored = yaml.safe_load(namespace.apply(manifest(engine={}, pod={}), "--dry-run=server", "--output=yaml"))
    assert stored["spec"] == manifest(engine={}, pod={}, replicas=1)["spec"]


def test_kubectl_explains_a_field(namespace):
    assert "Default: 1h." in " ".join(namespace.kubectl("explain", "infd.spec.pod.startupTimeout").split())
