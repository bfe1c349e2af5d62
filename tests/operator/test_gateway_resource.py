# SPDX-License-Identifier: Apache-2.0
"""What the operator makes of an InferenceGateway, over a namespace in memory."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from hostler_api.api_keys import TOKEN_VARIABLE, key_digest
from hostler_operator.resources.access import POLICY_ANNOTATION
from hostler_operator.resources.gateway import CONFIG_ANNOTATION, METRICS_PATH_ANNOTATION
from tests.support.object_store import Store
from tests.support.shared_room import SharedRoom

GATEWAYS = "inferencegateways"
WORKLOAD = ("deployments", "llm-inference-gateway")
EARLIER = "2099-01-01T00:00:00Z"


def secret(name):
    return {"secretRef": {"name": name, "key": "keys"}}


def reconciled(room, defaults=None):
    """Has a new operator reconcile all, until each has heard of the others. Returns the last writes."""

    async def run():
        async with room.controller(defaults or {}) as operator:
            operator.queue.halt()
            for _ in range(4):
                earlier = len(room.requests)
                names = [item["metadata"]["name"] for item in room.all("inferencedeployments")]
                for name in (*names, "llm.gateway"):
                    async with operator._reconciles.acquired(("team", name)):
                        await operator.reconcile("team", name)
                for gateway in operator._gateways.values():
                    gateway._rest_until = 0
            return [path for method, path in room.requests[earlier:] if method != "GET"]

    room.objects.pop(("pods", "llm-0"), None)
    return asyncio.run(run())


def test_its_config_has_every_deployment_and_no_key():
    room = SharedRoom()
    room.add("open", replicas=0, model={"names": ["a/b", "c"]}, engine={"maxModelLen": 512})
    room.add("closed", replicas=0, auth=secret("own"))
    room.add("keyless", replicas=0, auth=secret("absent"))
    room.add_secret("own", "model-key\n")
    room.add_secret("teams", "team-key")
    room.add_gateway(replicas=3, keys=[{"name": "red", "models": ["open"], **secret("teams")}])
    assert reconciled(room) == []

    backends, (key,) = room.backends, room.config.keys
    assert (backends["open"].names, backends["open"].max_model_len) == (["a/b", "c"], 512)
    digests = {name: backend.key_digests for name, backend in backends.items()}
    assert digests == {"open": None, "closed": [key_digest(b"model-key", room.config.salt)], "keyless": []}
    for address in (backends["open"].service, backends["open"].replicas):
        assert ("services", address.removesuffix(".team.svc:8000")) in room.objects
    written = json.dumps([item for (plural, _), item in room.objects.items() if plural != "secrets"])
    assert "model-key" not in written and "team-key" not in written

    workload = room.objects[WORKLOAD]["spec"]
    pod = workload["template"]["spec"]
    (volume,) = [item["name"] for item in pod["volumes"] if item.get("secret", {}).get("optional")]
    (mount,) = [item for item in pod["containers"][0]["volumeMounts"] if item["name"] == volume]
    assert (workload["replicas"], key.models, key.keys_file) == (3, ["open"], f"{mount['mountPath']}/keys")
    assert [port["port"] for port in room.objects["services", "llm"]["spec"]["ports"]] == [8000]
    assert room.status("llm", GATEWAYS)["models"] == 3


def test_a_deployments_replicas_routers_and_gateway_share_a_token_that_no_other_has():
    room = SharedRoom()
    room.add("first", routing={"policy": "Prefix"})
    room.add("second", replicas=0)
    room.add_gateway()
    reconciled(room)
    token = room.backends["first"].token
    (replica,) = room.all("statefulsets")
    assert (
        json.loads(replica["spec"]["template"]["metadata"]["annotations"][POLICY_ANNOTATION])["token"]
        == token
    )
    (router,) = room.objects["deployments", "first-router"]["spec"]["template"]["spec"]["containers"]
    assert router["env"] == [{"name": TOKEN_VARIABLE, "value": token}]
    path = room.objects[WORKLOAD]["spec"]["template"]["metadata"]["annotations"][METRICS_PATH_ANNOTATION]
    assert path == f"/{room.config.admin_token}/metrics"
    tokens = {token, room.backends["second"].token, room.config.admin_token}
    reported = json.dumps([room.all(plural) for plural in ("inferencedeployments", GATEWAYS, "events")])
    assert len(tokens) == 3 and not [each for each in tokens if each in reported]


def test_a_required_auth_closes_an_open_model_and_a_refused_secret_is_never_mounted():
    room = SharedRoom()
    room.add("open", replicas=0)
    room.add_secret("hub-token", "secret")
    room.add_gateway(keys=[{"name": "red", **secret("hub-token")}])
    reconciled(room, {"require": {"auth": True}, "allow": {"secrets": ["team-*"]}})
    assert (room.config.keys, room.backends["open"].key_digests) == ([], [])
    assert "hub-token" not in json.dumps(room.objects[WORKLOAD])
    assert "'hub-token' is not in the chart's" in room.condition("llm", "Degraded", GATEWAYS)["message"]


def test_a_missing_secret_of_a_key_is_named():
    room = SharedRoom()
    room.add_gateway(keys=[{"name": "red", **secret("absent")}])
    reconciled(room)
    (message,) = room.events("llm", "AuthFailed")
    assert "absent" in message and "red lets nobody in" in message


def test_the_first_to_have_a_name_keeps_it_and_both_are_told():
    room = SharedRoom()
    room.add("a-newer", replicas=0, model={"names": ["chat", "own"]})
    room.add("b-older", replicas=0, created=EARLIER, model={"names": ["chat"]})
    room.add_gateway()
    assert reconciled(room) == []
    assert {name: item.names for name, item in room.backends.items()} == {
        "a-newer": ["own"],
        "b-older": ["chat"],
    }
    reasons = [room.condition(name, "Degraded")["reason"] for name in ("a-newer", "b-older")]
    assert reasons == ["NameConflict", "Healthy"]
    for name in ("a-newer", "b-older", "llm"):
        (message,) = room.events(name, "NameConflict")
        assert "'chat' stays with b-older" in message and "refused to a-newer" in message

    room.edit("b-older", model={"names": ["own"]})  # Age takes no name from its holder.
    reconciled(room)
    assert {name: item.names for name, item in room.backends.items()} == {"a-newer": ["chat", "own"]}
    room.remove("inferencedeployments", "a-newer")
    reconciled(room)
    assert room.backends["b-older"].names == ["own"]
    assert not room.status("llm", GATEWAYS)["nameConflicts"]
    assert room.condition("b-older", "Degraded")["reason"] == "Healthy"


def test_no_request_is_sent_to_a_service_of_someone_else():
    room = SharedRoom()
    room._put("services", "model-direct", {"kind": "Service"})
    room.add("model", replicas=0)
    room.add_gateway()
    reconciled(room)
    assert room.backends == {}
    assert "model-direct exists" in room.condition("model", "Degraded")["message"]


def test_a_gateway_takes_no_service_from_a_deployment_of_its_name():
    room = SharedRoom()
    room.add("llm", replicas=0)
    room.add_gateway()
    reconciled(room)
    assert (
        "Service llm exists and is not this gateway's"
        in room.condition("llm", "Degraded", GATEWAYS)["message"]
    )


@pytest.mark.parametrize(
    ("change", "refusal"),
    [({"keys": None}, "route.allowUnauthenticated"), ({"route": {"namespace": "shared"}}, "shared/edge")],
)
def test_a_route_leads_to_it_until_it_would_be_open_or_is_not_allowed(change, refusal):
    room = SharedRoom()
    room.add_gateway(keys=[], route={"name": "edge", "hostnames": ["llm.example.com"]})
    reconciled(room)
    (rule,) = room.objects["httproutes", "llm"]["spec"]["rules"]
    assert (rule["backendRefs"], rule["matches"][0]["path"]["value"]) == (
        [{"name": "llm", "port": 8000}],
        "/v1",
    )
    assert room.status("llm", GATEWAYS)["route"] == "Pending"

    room.edit("llm", GATEWAYS, **change)
    earlier = len(room.requests)
    reconciled(room)
    first_write = next(request for request in room.requests[earlier:] if request[0] != "GET")
    assert first_write[0] == "DELETE" and not room.all("httproutes")
    assert refusal in room.condition("llm", "Degraded", GATEWAYS)["message"]


def test_a_new_deployment_reaches_the_running_pods_with_no_restart():
    async def scenario(room):
        def stamp():
            return room.objects["pods", "llm-0"]["metadata"]["annotations"][CONFIG_ANNOTATION]

        room.add_gateway()
        async with room.running(requeueInterval="1h"):
            await room.until(lambda: stamp() and room.objects[WORKLOAD])
            before = stamp(), room.objects[WORKLOAD]
            room.add("model", replicas=0)
            await room.until(lambda: "model" in room.backends and stamp() != before[0])
            assert room.objects[WORKLOAD] == before[1]
            room.remove(GATEWAYS, "llm")
            await room.until(lambda: ("services", "model-direct") not in room.objects)

    asyncio.run(scenario(SharedRoom()))


@pytest.mark.parametrize("status", [404, 403])
def test_deployments_run_in_a_cluster_that_lacks_its_crd(status):
    class OlderCluster(Store):
        async def call_api(self, method, path, *others, **options):
            if path.endswith(GATEWAYS):
                return SimpleNamespace(status=status, read=lambda: asyncio.sleep(0, b"refused"))
            if path == "/apis/hostler.dev/v1alpha1":
                served = json.dumps({"resources": [{"name": "inferencedeployments"}]}).encode()
                return SimpleNamespace(status=200, read=lambda: asyncio.sleep(0, served))
            return await super().call_api(method, path, *others, **options)

    written = OlderCluster().settle().deployment["status"]
    # An API server refuses to apply a field that its older InferenceDeployment does not have.
    assert not written.keys() & {"sleep", "routing", "passedPauses"}
