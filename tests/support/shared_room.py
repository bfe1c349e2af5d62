# SPDX-License-Identifier: Apache-2.0
"""A namespace in memory with a gateway and a few GPUs, in which a whole operator runs.

The store reports each write as a watch would, a toy scheduler starts pods while there is room, and a mock
transport answers for the pods of the engines and the gateway. No socket is opened.
"""

import asyncio
import base64
import copy
import json
import time
from contextlib import asynccontextmanager
from functools import partial
from unittest import mock

import httpx

from hostler_api.gateway_config import ACTIVITY_PATH, ADMIN_PORT, Activity, GatewayConfig, ModelActivity
from hostler_operator.kube.client import CHILD_KINDS
from hostler_operator.resources.metadata import DEPLOYMENT_LABEL, NODE_LABEL, labels_of, name_of
from tests.support.deployments import manifest, merged
from tests.support.object_store import READY, Store

GPU = "nvidia.com/gpu"
SLEEPY = {
    "model": {"cache": {"size": "1Gi"}},
    "autoscaling": {"minReplicas": 0, "maxReplicas": 1, "minResidence": "0s"},
    "resources": {"limits": {GPU: 1}},
}
_KINDS = {plural: kind for kind, (_, plural) in CHILD_KINDS.items()}
_NO_ROOM = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
_TIMERS = {"scrapeInterval": "50ms", "requeueInterval": "200ms", "wakeRetryDelay": "1h"}


class SharedRoom(Store):
    def __init__(self, gpus=1):
        self.operator = None
        super().__init__()
        self.objects.clear()
        self.gpus = gpus
        self.held = set()  # The deployments for which the gateway holds a request.
        self.last_use = {}
        self.broken = {}  # The termination message with which a deployment's engine exits.
        self.starts = []
        self.has_queue = False  # Whether a pod with no room waits behind a scheduling gate.
        self._selector = {}

    def add(self, name, created="2100-01-01T00:00:00Z", **spec):
        offline = {"model": {"source": "pvc://models"}, "qualification": {"enabled": False}}
        document = manifest(name, **merged(offline, spec))
        self._put(
            "inferencedeployments", name, merged(document, {"metadata": {"creationTimestamp": created}})
        )

    def add_gateway(self, **spec):
        self._put("inferencegateways", "llm", manifest("llm") | {"kind": "InferenceGateway", "spec": spec})
        labels = {"hostler.dev/gateway": "llm"}
        self._put(
            "pods", "llm-0", {"metadata": {"labels": labels}, "spec": {}, "status": {"podIP": "gateway"}}
        )

    def add_secret(self, name, text):
        self._put("secrets", name, {"data": {"keys": base64.b64encode(text.encode()).decode()}})

    def edit(self, name, plural="inferencedeployments", **spec):
        item = merged(self.objects[plural, name], {"spec": spec})
        item["metadata"]["generation"] += 1
        self._put(plural, name, item)

    def remove(self, plural, name):
        self._answer("DELETE", None, plural, name)

    def fail_download(self, reason, message):
        (job,) = self.all("jobs")
        ended = {"terminated": {"exitCode": 1, "message": json.dumps({"reason": reason, "message": message})}}
        pod = merged(job["spec"]["template"], {"metadata": {"ownerReferences": [job["metadata"]]}})
        container = {"name": "download", "restartCount": 0, "state": ended}
        self._put("pods", "download", pod | {"status": {"phase": "Failed", "containerStatuses": [container]}})

    def status(self, name, plural="inferencedeployments"):
        return self.objects[plural, name]["status"]

    def condition(self, name, kind, plural="inferencedeployments"):
        return next(item for item in self.status(name, plural)["conditions"] if item["type"] == kind)

    def events(self, name, reason):
        events = (item for item in self.all("events") if item["involvedObject"]["name"] == name)
        return [item["message"] for item in events if item["reason"] == reason]

    @property
    def config(self):
        data = self.objects["configmaps", "llm-inference-gateway"]["data"]
        return GatewayConfig.model_validate_json(data["gateway.json"])

    @property
    def backends(self):
        return {backend.deployment: backend for backend in self.config.backends}

    @property
    def serving(self):
        return {labels_of(pod)[DEPLOYMENT_LABEL] for pod in self._engines if "podIP" in pod["status"]}

    def state(self, name):
        return self.status(name)["sleep"]["state"]

    async def until(self, check):
        deadline = time.monotonic() + 60
        while True:
            try:
                assert check(), json.dumps([item["status"] for item in self.all("inferencedeployments")])
                return
            except (AssertionError, LookupError):
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.01)

    async def request(self, name):
        """Holds a request until the model serves."""
        self.held.add(name)
        await self.until(lambda: name in self.serving and self.state(name) == "Awake")
        self.held.remove(name)
        self.last_use[name] = time.time()

    @asynccontextmanager
    async def running(self, defaults=None, **timers):
        """Runs a new operator, which hears of every object as at the start of its watches."""
        client = partial(httpx.AsyncClient, transport=httpx.MockTransport(self._answer_for_a_pod))
        with mock.patch("httpx.AsyncClient", client):
            operator = self.controller(defaults or {}, **_TIMERS | timers)
        async with operator as self.operator:
            for (plural, _), item in self.objects.items():
                self._report(plural, item)
            scheduling = asyncio.create_task(self._run_pods())
            try:
                yield
            finally:
                self.operator = None
                if not scheduling.cancel():
                    scheduling.result()

    @property
    def _engines(self):
        return [pod for pod in self.all("pods") if DEPLOYMENT_LABEL in labels_of(pod)]

    async def _run_pods(self):
        while True:
            await asyncio.sleep(0.01)
            wanted = {f"{name_of(item)}-0": item for item in self.all("statefulsets")}
            for pod in self._engines:
                if name_of(pod) not in wanted:
                    self.remove("pods", name_of(pod))
            for name, replica in wanted.items():
                before = self.objects.get(("pods", name))
                has_room = sum("nodeName" in pod["spec"] for pod in self._engines) < self.gpus
                if before is None or ("nodeName" not in before["spec"] and has_room):
                    self._put("pods", name, self._pod_of(replica, has_room))

    def _pod_of(self, replica, has_room):
        pod = copy.deepcopy(replica["spec"]["template"]) | {"kind": "Pod"}
        pod["metadata"]["labels"][NODE_LABEL] = "0"
        pod["metadata"]["ownerReferences"] = [{key: replica["metadata"][key] for key in ("name", "uid")}]
        deployment = labels_of(pod)[DEPLOYMENT_LABEL]
        pod["spec"]["schedulingGates"] = [{"name": "queue"}] if self.has_queue and not has_room else []
        if pod["spec"]["schedulingGates"]:
            return pod
        if not has_room:
            return pod | {"status": {"conditions": [_NO_ROOM | {"message": f"1 Insufficient {GPU}."}]}}
        pod["spec"]["nodeName"] = "node"
        self.starts.append(deployment)
        self.last_use[deployment] = time.time()
        if deployment in self.broken:
            ended = {"terminated": {"exitCode": 1, "message": json.dumps(self.broken[deployment])}}
            return pod | {
                "status": {"containerStatuses": [{"name": "engine", "restartCount": 0, "state": ended}]}
            }
        return pod | {"status": READY | {"podIP": deployment}}

    async def _answer_for_a_pod(self, request):
        if request.url.port == ADMIN_PORT:
            if request.url.path != f"/{self.config.admin_token}{ACTIVITY_PATH}":
                return httpx.Response(401)
            while request.url.params["after"] == (cursor := str(sorted(self.held))):
                await asyncio.sleep(0.01)
            models = dict.fromkeys(self.held, ModelActivity(held=1))
            text = Activity(cursor=cursor, uptime_seconds=1, models=models).model_dump_json()
        else:
            idle = max(0, time.time() - self.last_use[request.url.host])
            text = f"vllm:num_requests_running 0\nhostler_idle_duration_seconds {idle}\n"
        return httpx.Response(200, stream=httpx.ByteStream(text.encode()))

    async def call_api(self, method, path, query, body, **_):
        await asyncio.sleep(0)
        self._selector = dict(term.split("=") for term in query.get("labelSelector", "").split(",") if term)
        if path.endswith("/status"):  # An apply drops the fields that it leaves out.
            self.objects.get(tuple(path.split("/")[-3:-1]), {}).pop("status", None)
        return await super().call_api(method, path, query, body)

    def _answer(self, method, body, plural, name=None):
        if (
            method == "PATCH"
            and plural in ("pods", "inferencedeployments", "inferencegateways")
            and (plural, name) not in self.objects
        ):
            return None
        answer = super()._answer(method, body, plural, name)
        if method == "GET" and name is None:
            return {
                "items": [
                    item for item in answer["items"] if self._selector.items() <= labels_of(item).items()
                ]
            }
        if method == "DELETE" and answer:
            self._report(plural, merged(answer, {"metadata": {"resourceVersion": next(self._numbers)}}))
        return answer

    def _put(self, plural, name, item):
        stored = super()._put(plural, name, item)
        self._report(plural, stored)
        return stored

    def _report(self, plural, item):
        owner = labels_of(item).get(DEPLOYMENT_LABEL)
        if self.operator is None:
            return
        if plural == "inferencedeployments":
            self.operator.on_deployment_event(("team", name_of(item)), is_edit=False)
        elif plural == "inferencegateways":
            self.operator.on_gateway_event("team", name_of(item))
        elif owner and plural in _KINDS:
            version = int(item["metadata"]["resourceVersion"])
            self.operator.on_child_event(
                ("team", owner), _KINDS[plural], name_of(item), version=version, is_deleted=False
            )
