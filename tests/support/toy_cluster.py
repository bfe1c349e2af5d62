# SPDX-License-Identifier: Apache-2.0
"""A store in memory with a kubelet, whose pods check keys with the engine's own code."""

import asyncio
import base64
import copy
import json
import os
from functools import partial
from ipaddress import IPv4Address
from unittest import mock

import httpx

from hostler_api import api_keys
from hostler_api.status import RevisionVerdict
from hostler_operator.controller import access, qualification
from hostler_operator.resources.metadata import NODE_LABEL, SERVING_LABEL, SLOT_LABEL, Owner
from hostler_operator.resources.replica import stateful_set
from hostler_operator.resources.revision import read_revision
from hostler_operator.rollout.qualification import QualificationState
from hostler_operator.rollout.requests import PROMOTE, ROLLBACK_FROM, ROLLBACK_TO, stamp
from tests.support.object_store import READY, Store

OLD_IMAGE = "engine:0.1.0"  # It reads its config once, and knows no policy.
WRONG = 13  # The gates reject a revision with this server.maxQueue.


def auth(secret, **more):
    return {"secretRef": {"name": secret, "key": "keys"}, **more}


class Engine:
    """Its files are those that its pod's mounts had at the kubelet's last sync."""

    def __init__(self, cluster, name):
        self._cluster, self._name = cluster, name
        self.sync()
        container = cluster.objects["pods", name]["spec"]["containers"][0]
        self.is_old = container["image"] == OLD_IMAGE
        variables = {item["name"]: item.get("value", "") for item in container["env"] if not self.is_old}
        config = json.loads(self._files["/etc/hostler/config/engine.json"])
        with mock.patch.dict(os.environ, variables), self._reading():
            self._keys = api_keys.Keys(config.get("apiKeysFile"))

    def sync(self):
        pod, objects = self._cluster.objects["pods", self._name], self._cluster.objects
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        self._files = {}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            volume, files = volumes[mount["name"]], {}
            if source := volume.get("configMap"):
                files = {
                    key: text.encode() for key, text in objects["configmaps", source["name"]]["data"].items()
                }
            elif source := volume.get("secret"):
                data = objects.get(("secrets", source["secretName"]), {}).get("data", {})
                files = {
                    item["path"]: base64.b64decode(data.get(item["key"], "")) for item in source["items"]
                }
            elif source := volume.get("downwardAPI"):
                for item in source["items"]:
                    field, key, _ = item["fieldRef"]["fieldPath"].removeprefix("metadata.").split("'")
                    files[item["path"]] = pod["metadata"][field.removesuffix("[")].get(key, "").encode()
            self._files |= {f"{mount['mountPath']}/{name}": content for name, content in files.items()}

    def caller(self, key):
        with self._reading():
            return self._keys.identify([(b"x-api-key", key.encode())] if key else [])

    def ready(self):
        with self._reading():
            return httpx.Response(
                200, headers={} if self.is_old else {api_keys.POLICY_HEADER: self._keys.policy_id}
            )

    def _reading(self):
        return mock.patch.object(api_keys, "_read", lambda file: self._files.get(file, b""))


class ToyCluster(Store):
    """The Secrets `a` and `b` hold the keys `key a` and `key b`."""

    def __init__(self, **spec):
        super().__init__(**spec)
        self.defaults, self.engines = {"pod": {"image": "engine:1"}}, {}
        self.is_stuck = False  # The kubelet brings no change to the pods that run.
        self.refused = set()  # The plurals that the API server forbids.
        for name in "ab":
            self.set_secret(name, f"key {name}\n")

    @classmethod
    def after_upgrade(cls, **spec):
        """Its pods run an image of 0.1.0, from their revision's template as it was stored."""
        cluster = cls(**spec)
        cluster.defaults["pod"]["image"] = OLD_IMAGE
        cluster.settle()
        revision = read_revision(*cluster.all("controllerrevisions"))
        for replica in cluster.all("statefulsets"):
            slot = int(replica["metadata"]["labels"][SLOT_LABEL])
            replica["spec"] = stateful_set(Owner("demo", "team"), revision, slot, admitted=True)["spec"]
        cluster.evict()
        cluster.defaults["pod"]["image"] = "engine:1"
        return cluster

    @property
    def status(self):
        return self.deployment["status"]

    def condition(self, kind):
        return next(item for item in self.status["conditions"] if item["type"] == kind)

    def set_secret(self, name, keys):
        self._put("secrets", name, {"data": {"keys": base64.b64encode(keys.encode()).decode()}})

    def edit(self, **fields):
        self.deployment["spec"] = _without_nulls(self.deployment["spec"] | fields)
        self.deployment["metadata"]["generation"] += 1

    def promote(self):
        self._request({PROMOTE: self._stamp("targetRevision")})

    def roll_back(self):
        previous = self.status.get("previousRevision", "")
        self._request({ROLLBACK_FROM: self._stamp("specRevision"), ROLLBACK_TO: previous})

    def evict(self):
        self.objects = {key: item for key, item in self.objects.items() if key[0] != "pods"}
        self.run_kubelet()

    def pod_ids(self):
        return {pod["metadata"]["uid"] for pod in self.all("pods")}

    def serving(self):
        """The engines behind the Service."""
        pods = (pod for pod in self.all("pods") if pod["metadata"]["labels"].get(SERVING_LABEL))
        return [self.engines[pod["metadata"]["name"]] for pod in pods if self._has_replica(pod)]

    def admitted(self):
        """Which of no key and the two keys some serving pod lets in."""
        return {key for key in (None, "key a", "key b") for engine in self.serving() if engine.caller(key)}

    def run_kubelet(self):
        for pod in self.all("pods"):
            name = pod["metadata"]["name"]
            if SLOT_LABEL not in pod["metadata"]["labels"]:
                continue
            if not self._has_replica(pod):
                del self.objects["pods", name]
            elif not self.is_stuck:
                self.engines[name].sync()
        for replica in self.all("statefulsets"):
            if ("pods", name := f"{replica['metadata']['name']}-0") not in self.objects:
                status = READY | {"podIP": str(IPv4Address("127.1.0.0") + next(self._numbers))}
                pod = copy.deepcopy(replica["spec"]["template"]) | {"kind": "Pod", "status": status}
                pod["metadata"]["labels"][NODE_LABEL] = "0"
                pod["metadata"]["ownerReferences"] = [
                    {key: replica["metadata"][key] for key in ("name", "uid")}
                ]
                self._put("pods", name, pod)
                self.engines[name] = Engine(self, name)

    def reconcile(self):
        """Has a new operator reconcile once. Returns the seconds until the next one is due."""

        async def run():
            async with self.controller(self.defaults) as controller:
                return await controller.reconcile("team", "demo")

        client = partial(httpx.AsyncClient, transport=httpx.MockTransport(self._answer_as_pod))
        with (
            mock.patch("httpx.AsyncClient", client),
            mock.patch.object(access, "_CONFIRM_SECONDS", 0),
            mock.patch.object(qualification, "qualification_by_gates", self._qualification_by_gates),
        ):
            return asyncio.run(run())

    def settle(self, check=lambda: None):
        """Reconciles until a reconcile writes nothing."""
        for _ in range(30):
            earlier = len(self.requests)
            self.reconcile()
            check()
            before = self.pod_ids()
            self.run_kubelet()
            check()
            if before == self.pod_ids() and all(method == "GET" for method, _ in self.requests[earlier:]):
                return self
        raise AssertionError(f"It never settles: {self.requests[earlier:]}, {self.status}")

    async def call_api(self, method, path, query, body, **options):
        answer = await super().call_api(method, path, query, body, **options)
        if any(f"/{plural}/" in path for plural in self.refused):
            answer.status = 403
        return answer

    def _answer(self, method, body, plural, name=None):
        if (method, plural) == (
            "PATCH",
            "inferencedeployments",
        ):  # Apply drops what it leaves out.
            self.deployment["status"] = {}
        return super()._answer(method, body, plural, name)

    def _put(self, plural, name, item):
        return super()._put(plural, name, _without_nulls(item))

    def _answer_as_pod(self, request):
        pods = [pod for pod in self.all("pods") if pod["status"].get("podIP") == request.url.host]
        if not pods or request.url.path != "/ready":
            return httpx.Response(404)
        engine = self.engines[pods[0]["metadata"]["name"]]
        if not self.is_stuck:
            engine.sync()
        return engine.ready()

    def _qualification_by_gates(self, observed, children, *_):
        if not any(item.ready for item in observed.replicas if item.revision == observed.target):
            return QualificationState(False)
        spec = read_revision(children["ControllerRevision"][observed.target]).spec
        outcome = "Fail" if spec.get("server", {}).get("maxQueue") == WRONG else "Pass"
        return QualificationState(
            outcome == "Pass", RevisionVerdict(revision=observed.target, outcome=outcome, message="So.")
        )

    def _has_replica(self, pod):
        owner = pod["metadata"]["ownerReferences"][0]["uid"]
        return any(item["metadata"]["uid"] == owner for item in self.all("statefulsets"))

    def _stamp(self, field):
        return stamp(self.status[field], self.deployment["metadata"]["generation"])

    def _request(self, annotations):
        self.deployment["metadata"].setdefault("annotations", {}).update(annotations)


def _without_nulls(value):
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}
