# SPDX-License-Identifier: Apache-2.0
"""Driving the test cluster as a user does: with kubectl, helm and the `openai` client."""

import json
import time
from dataclasses import dataclass

import httpx
import openai

from hack.generated import CHART
from hack.testcluster import lifecycle
from hack.testcluster.commands import run
from tests.support.deployments import manifest, merged

_SMALL = {
    "engine": {"maxModelLen": 1024, "maxSequences": 2, "maxBatchTokens": 128},
    "kvCache": {"blocks": 32},
    "resources": {"requests": {"cpu": "10m", "memory": "512Mi"}, "limits": {"memory": "3Gi"}},
}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def eventually(check, seconds=240):
    """Retries until `check` returns something true, and raises nothing."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, f"{check} stayed false"
            return result
        except Exception:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--output=json"))
        return found.get("items", found)

    def apply(self, document, *options):
        return self.kubectl("apply", "--filename=-", *options, stdin=json.dumps(document))

    def deploy(self, name, **spec):
        self.apply(manifest(name, **merged(_SMALL, spec)))
        return Deployed(self, name)

    def set_secret(self, name, **values):
        data = {"stringData": values}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, **data})


OPERATOR = Namespace("hostler")


def install_chart(chart=CHART, **values):
    run(
        *("helm", "upgrade", "--install", "hostler", chart, "--wait", "--values=-"),
        *("--namespace", OPERATOR.name),
        stdin=json.dumps(merged(lifecycle.chart_values(), values)),
    )


@dataclass(frozen=True)
class Deployed:
    namespace: Namespace
    name: str

    def read(self):
        return self.namespace.get("infd", self.name)

    def change(self, **spec):
        self.namespace.kubectl("patch", "infd", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def delete(self):
        self.namespace.kubectl("delete", "infd", self.name)

    def children(self, kinds):
        return self.namespace.get(kinds, f"--selector=hostler.dev/deployment={self.name}")

    def pods(self):
        return [pod for pod in self.children("pods") if "deletionTimestamp" not in pod["metadata"]]

    def pod(self):
        (pod,) = self.pods()
        return pod

    def events(self, reason):
        selector = f"--field-selector=involvedObject.uid={self.read()['metadata']['uid']},reason={reason}"
        return [event["message"] for event in self.namespace.get("events", selector)]

    def wait_for(self, condition, reason):
        """Returns the status, once it describes the latest spec and has this condition."""

        def check():
            document = self.read()
            status = document["status"]
            assert status["observedGeneration"] == document["metadata"]["generation"]
            assert {item["type"]: item["reason"] for item in status["conditions"]}[condition] == reason, (
                status
            )
            return status

        return eventually(check)

    def wait_until_settled(self):
        status = self.wait_for("Progressing", "Settled")
        if status["readyReplicas"]:  # kube-proxy follows the endpoints a moment later.
            eventually(lambda: httpx.get(f"{self.url()}/ready", trust_env=False).raise_for_status())
        return status

    def fault(self, reason):
        conditions = self.wait_for("Degraded", reason)["conditions"]
        return next(item["message"] for item in conditions if item["type"] == "Degraded")

    def url(self):
        return f"http://{self.namespace.get('service', self.name)['spec']['clusterIP']}:8000"

    def client(self, key="none"):
        """It never retries, and makes a new connection for each request, so that nothing hides a failure."""
        http = openai.DefaultHttpxClient(trust_env=False, headers={"Connection": "close"})
        return openai.OpenAI(base_url=f"{self.url()}/v1", api_key=key, max_retries=0, http_client=http)

    def ask(self, client=None, model=None):
        stream = (client or self.client()).chat.completions.create(
            model=model or self.name, messages=QUESTION, max_tokens=10, temperature=0, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)
