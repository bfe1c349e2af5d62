# SPDX-License-Identifier: Apache-2.0
"""Routers come and go in front of a serving deployment, and an HTTPRoute with them."""

import json
from functools import partial

import httpx
import openai
import pytest

from hostler_api.api_keys import CHALLENGE_HEADER, PROOF_HEADER, replica_proof
from hostler_operator.resources.metadata import Owner
from tests.support.waiting import eventually

KEY = "routing-key"
GROUP = "gateway.networking.k8s.io"
# No gateway runs here, so the test plays its controller, on a CRD that takes any fields.
ROUTE_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": f"httproutes.{GROUP}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
    "spec": {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "HTTPRoute", "plural": "httproutes"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


@pytest.fixture(scope="module")
def model(namespace):
    namespace.set_secret("keys", keys=KEY)
    deployed = namespace.deploy_fake("routed", auth={"secretRef": {"name": "keys", "key": "keys"}})
    deployed.wait_until_settled()
    yield deployed
    deployed.delete()


def routing(model):
    return model.read()["status"].get("routing", {})


def test_no_request_fails_while_routers_come_follow_a_rollout_and_go(model):
    client, namespace = model.client(KEY), model.namespace
    with model.under_load(lambda: model.ask(client)) as answers:
        model.change(routing={"policy": "Prefix"})
        eventually(lambda: routing(model)["readyRouters"] == 2)
        assert namespace.get("service", model.name)["spec"]["selector"] == {"hostler.dev/router": model.name}
        model.change(model={"names": [model.name, "alias"]})
        model.wait_until_settled()
        eventually(lambda: len(model.children("pods")) == 1)
        assert "Paris" in model.ask(client, model="alias")
        with pytest.raises(openai.AuthenticationError):
            model.ask(model.client("wrong"))
        address = model.pod()["status"]["podIP"]
        eventually(
            lambda: f'Replicas: {address}:8000"' in namespace.kubectl("logs", "deployment/routed-router")
        )
        assert "no proof" not in namespace.kubectl("logs", "deployment/routed-router")
        proof = replica_proof(
            Owner(model.name, namespace.name, model.read()["metadata"]["uid"]).token, "c", address, 8000
        )
        ready = partial(httpx.get, f"http://{address}:8000/ready", trust_env=False)
        eventually(lambda: ready(headers={CHALLENGE_HEADER: "c"}).headers[PROOF_HEADER] == proof)
        model.change(routing=None)
        eventually(lambda: len(model.children("services,deployments")) == 1)
    print(f"{len(answers)} requests")
    assert answers and [answer for answer in answers if "Paris" not in str(answer)] == []
    assert not model.events("DriftRepaired")


def test_the_http_route_follows_the_spec_and_status_the_gateway(model):
    namespace = model.namespace

    def answer_as_the_gateway(status, reason):
        condition = {"type": "Accepted", "status": status, "reason": reason, "message": "Says the gateway."}
        patch = {"status": {"parents": [{"parentRef": {"name": "edge"}, "conditions": [condition]}]}}
        namespace.kubectl("patch", "httproute", model.name, "--type=merge", "--patch", json.dumps(patch))
        eventually(lambda: routing(model)["gateway"] == reason)

    model.change(routing={"gateway": {"name": "edge", "hostnames": ["a.example.com", "b.example.com"]}})
    assert "Install the Gateway API" in model.fault("RoutingFailed")
    namespace.apply(ROUTE_CRD)
    try:
        model.wait_for("Degraded", "Healthy")
        answer_as_the_gateway("False", "NotAllowedByListeners")
        assert "Says the gateway." in model.fault("RoutingFailed")
        answer_as_the_gateway("True", "Accepted")
        model.change(routing={"gateway": {"hostnames": None}})
        eventually(lambda: "hostnames" not in namespace.get("httproute", model.name)["spec"])
        model.change(routing=None)
        eventually(lambda: not namespace.get("httproutes") and not routing(model))
    finally:
        namespace.kubectl("delete", "crd", ROUTE_CRD["metadata"]["name"])


def test_a_service_of_someone_else_keeps_the_routers_away_and_the_model_serving(model):
    model.namespace.kubectl("create", "service", "clusterip", "routed-direct", "--tcp=80")
    model.change(routing={"policy": "Prefix"})
    assert "Service routed-direct exists" in model.fault("RoutingFailed")
    assert "Paris" in model.ask(model.client(KEY))
    model.change(routing=None)
    model.wait_for("Degraded", "Healthy")
    assert model.namespace.get("service", "routed-direct")["spec"]["ports"][0]["port"] == 80
