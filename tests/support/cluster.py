# SPDX-License-Identifier: Apache-2.0
"""Driving the test cluster as a user does: with kubectl, helm and the `openai` client."""

import json
import re
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from hack.generated import CHART
from hack.testcluster import layout, lifecycle
from hack.testcluster.commands import ClusterError, run
from hack.testcluster.node import Node
from hostler_api.deployment import GROUP, PLURAL, VERSION
from tests.support.api_server import fetch
from tests.support.deployments import manifest, merged
from tests.support.waiting import eventually

# On cores that others share, an engine's threads would spend their time waiting for each other.
ONE_THREAD = {"name": "OMP_NUM_THREADS", "value": "1"}
_SMALL = {
    "pod": {"env": [ONE_THREAD]},
    "engine": {"maxModelLen": 1024, "maxSequences": 2, "maxBatchTokens": 128},
    "kvCache": {"blocks": 32},
    "qualification": {"enabled": False},
    "resources": {"requests": {"cpu": "10m", "memory": "512Mi"}, "limits": {"memory": "3Gi"}},
}
# The Lease keeps its length, since a leader that a busy machine starves for most of it exits.
_SHORT_TIMERS = {
    "scrapeInterval": "2s",
    "vitalsInterval": "2s",
    "requeueInterval": "2s",
    "taskRetryDelay": "1s",
    "maxBackoff": "5s",
}
# The API group and the resource, by the name that the tests give to kubectl.
_POLLED = {
    "pod": ("/api/v1", "pods"),
    "pods": ("/api/v1", "pods"),
    "pvc": ("/api/v1", "persistentvolumeclaims"),
    "configmap": ("/api/v1", "configmaps"),
    "jobs": ("/apis/batch/v1", "jobs"),
    "lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "statefulsets": ("/apis/apps/v1", "statefulsets"),
}
_WAIT_SECONDS = 900  # A qualification takes minutes on cores that several clusters share.
_KILL_CORE = """
import psutil
(core,) = [child for child in psutil.Process(1).children() if "hostler_engine.core" in child.cmdline()]
core.kill()
"""
FAKE_CORE_SOURCE = Path(__file__).with_name("fake_core")
_FAKE_CORE_MOUNT = "/opt/fake-core"
NO_DRAIN_DELAY = {"drainDelay": "0s"}  # For a test that sends nothing new to a pod that stops.
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def fake_core_env(*, load_seconds=0, step_seconds=0.01):
    """The variables that turn the fake core on, and say how long it takes to start and to run a step."""
    values = {
        "PYTHONPATH": _FAKE_CORE_MOUNT,
        "FAKE_CORE_LOAD_SECONDS": load_seconds,
        "FAKE_CORE_STEP_SECONDS": step_seconds,
    }
    return [{"name": name, "value": str(value)} for name, value in values.items()]


@dataclass(frozen=True)
class Namespace:
    name: str

    def create(self, security_level):
        labels = {"pod-security.kubernetes.io/enforce": security_level}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}}
        )
        return self

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def get(self, kinds, *arguments):
        """Takes the arguments of `kubectl get`. What the tests often poll is read without a process."""
        if group := _POLLED.get(kinds):
            path = f"{group[0]}/namespaces/{self.name}/{group[1]}"
            match [part for argument in arguments for part in argument.split("=", 1)]:
                case []:
                    return fetch(path)
                case [name] if not name.startswith("-"):
                    return fetch(f"{path}/{name}")
                case ["--selector", selector] if len(arguments) == 1:
                    return fetch(path, labelSelector=selector)
        found = json.loads(self.kubectl("get", kinds, *arguments, "--output=json"))
        return found.get("items", found)

    def fetch(self, path, **query):
        """Reads objects of the core API group, such as `pods` or `pods/NAME`, more cheaply than `get`."""
        return fetch(f"/api/v1/namespaces/{self.name}/{path}", **query)

    def apply(self, document, *options):
        return self.kubectl("apply", "--filename=-", *options, stdin=json.dumps(document))

    def remove(self, *arguments):
        """Deletes without waiting. kubectl may wait for ever on an object that comes back under its name."""
        self.kubectl("delete", *arguments, "--wait=false")

    def deploy(self, name, **spec):
        self.apply(manifest(name, **merged(_SMALL, spec)))
        return Deployed(self, name)

    def deploy_fake(self, name, **spec):
        """Deploys pods whose core imports no torch and reads no weights, for a test of the operator alone.

        They answer `QUESTION`, but have no cache tiers, pass no gates and form no group. A `pod.env` of the
        caller's must include `fake_core_env()`.
        """
        files = {path.name: path.read_text() for path in FAKE_CORE_SOURCE.glob("*.py")}
        self.apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "fake-core"}, "data": files}
        )
        pod = {
            "env": fake_core_env(),
            "volumes": [{"name": "fake-core", "configMap": {"name": "fake-core"}}],
            "volumeMounts": [{"name": "fake-core", "mountPath": _FAKE_CORE_MOUNT}],
        }
        return self.deploy(name, **merged({"engine": {"loadFormat": "Dummy"}, "pod": pod}, spec))

    def claim_folder(self, name, folder):
        """Makes a folder of this machine a claim, which even a restricted pod may mount."""
        shared = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        volume = {**shared, "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        claim = {**shared, "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
        for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
            self.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})

    def set_secret(self, name, **values):
        data = {"stringData": values}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, **data})


OPERATOR = Namespace("hostler")


def active_operator():
    """The pod that holds the Lease."""
    holder = OPERATOR.get("lease", "hostler")["spec"]["holderIdentity"]
    return OPERATOR.fetch(f"pods/{holder.partition('_')[0]}")


def operator_logs():
    return OPERATOR.kubectl("logs", "--selector=app.kubernetes.io/name=hostler-operator", "--tail=-1")


def kill_9(pod):
    """Kills the pod's first container from its node, since PID 1 takes no SIGKILL from inside."""
    container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    node = Node.named(pod["spec"]["nodeName"])
    node.machine.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", container)


def container_processes():
    """The processes in the containers of this cluster's nodes, by the container's id."""
    found = defaultdict(list)
    for process in psutil.process_iter():
        with suppress(OSError):
            cgroups = Path(f"/proc/{process.pid}/cgroup").read_text()
            if match := re.search(rf"/{layout.NAME}-node\d/kubepods/.*/(\w{{64}})$", cgroups, re.MULTILINE):
                found[match[1]].append(process)
    return found


def processes_of(pod):
    """Pairs of a role, `main` or `core`, and a process."""
    container = pod["status"].get("containerStatuses", [{}])[0].get("containerID", "").partition("://")[2]
    found = []
    for process in sorted(container_processes()[container], key=psutil.Process.create_time):
        with suppress(psutil.NoSuchProcess):
            if not found or "hostler_engine.core" in process.cmdline():
                found.append(("core" if found else "main", process))
    return found


def install_chart(chart=CHART, timers=_SHORT_TIMERS, **values):
    """Installs or upgrades the release. With `timers={}`, the operator's timers keep their defaults."""
    if timers:  # The chart of 0.1.0 refuses the key.
        values["timers"] = timers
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
        return fetch(f"/apis/{GROUP}/{VERSION}/namespaces/{self.namespace.name}/{PLURAL}/{self.name}")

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
        selector = f"involvedObject.uid={self.read()['metadata']['uid']},reason={reason}"
        return [event["message"] for event in self.namespace.fetch("events", fieldSelector=selector)]

    def hostler(self, command, *options):
        return run(
            sys.executable, "-m", "hostler_operator", command, self.name, "-n", self.namespace.name, *options
        )

    def wait_for(self, condition, reason, seconds=_WAIT_SECONDS):
        """Returns the status, once it describes the latest spec and has this condition."""

        def check():
            document = self.read()
            status = document["status"]
            assert status["observedGeneration"] == document["metadata"]["generation"]
            assert {item["type"]: item["reason"] for item in status["conditions"]}[condition] == reason, (
                status
            )
            return status

        return eventually(check, seconds)

    def wait_until_settled(self):
        status = self.wait_for("Progressing", "Settled")
        if status["readyReplicas"]:  # kube-proxy follows the endpoints a moment later.
            eventually(lambda: httpx.get(f"{self.url()}/ready", trust_env=False).raise_for_status())
        return status

    def message(self, condition, reason, seconds=_WAIT_SECONDS):
        conditions = self.wait_for(condition, reason, seconds)["conditions"]
        return next(item["message"] for item in conditions if item["type"] == condition)

    def fault(self, reason, seconds=_WAIT_SECONDS):
        return self.message("Degraded", reason, seconds)

    def metric(self, name, **labels):
        """The sum of its series, from the one pod, which need not be in the Service."""
        text = httpx.get(f"http://{self.pod()['status']['podIP']}:8000/metrics", trust_env=False).text
        families = text_string_to_metric_families(text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def table_with_external_hits(self):
        """What `kubectl get` prints, which must show hits in the tiers."""
        header, row = self.namespace.kubectl("get", "infd", self.name).splitlines()
        assert int(row[header.index("EXTERNAL%") : header.index("MODEL")]) > 0
        return f"{header}\n{row}"

    def evict(self, pod, query=""):
        """Evicts the pod as a drain does. Returns whether the disruption budget allows it."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{name}/eviction{query}"
        try:
            run("kubectl", "create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))
        except ClusterError as refusal:
            assert "disruption budget" in str(refusal)
            return False
        return True

    def kill_engine(self):
        self.namespace.kubectl("exec", self.pod()["metadata"]["name"], "--", "python", "-c", _KILL_CORE)

    @contextmanager
    def under_load(self, request, clients=1, pause=1):
        """Repeats a request while the block runs. The list gains each result, or its exception."""
        results, done = [], threading.Event()

        def repeat():
            while not done.wait(pause):
                try:
                    results.append(request())
                except (openai.OpenAIError, httpx.HTTPError) as error:
                    results.append(error)

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(repeat) for _ in range(clients)]
            try:
                yield results
            finally:
                done.set()
        for client in running:
            client.result()

    def url(self):
        service = self.namespace.fetch(f"services/{self.name}")
        return f"http://{service['spec']['clusterIP']}:8000"

    def client(self, key="none"):
        """A client that never retries and reuses no connection, so that nothing hides a failure."""
        http = openai.DefaultHttpxClient(trust_env=False, headers={"Connection": "close"})
        return openai.OpenAI(base_url=f"{self.url()}/v1", api_key=key, max_retries=0, http_client=http)

    def ask(self, client=None, model=None):
        stream = (client or self.client()).chat.completions.create(
            model=model or self.name, messages=QUESTION, max_tokens=10, temperature=0, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


@dataclass(frozen=True)
class Gateway:
    namespace: Namespace
    name: str

    @classmethod
    def create(cls, namespace, name="llm", **spec):
        namespace.apply(manifest(name) | {"kind": "InferenceGateway", "spec": spec})
        return cls(namespace, name)

    def pods(self):
        return self.namespace.fetch("pods", labelSelector=f"hostler.dev/gateway={self.name}")

    def url(self):
        return Deployed(self.namespace, self.name).url()

    @staticmethod
    def url_of(pod):
        return f"http://{pod['status']['podIP']}:8000"

    @staticmethod
    def client(kind, url, key="none"):
        """A client of `openai` or `anthropic` that never retries, so that nothing hides a failure."""
        http = sys.modules[kind.__module__.partition(".")[0]].DefaultHttpxClient(trust_env=False)
        return kind(base_url=url, api_key=key, max_retries=0, http_client=http)

    def wait_for_models(self, names, key="none"):
        """Waits until each of its pods, and its Service, lists them."""

        def lists_them(url):
            listed = self.client(openai.OpenAI, f"{url}/v1", key).models.list()
            return set(names) <= {model.id for model in listed}

        self.namespace.kubectl("wait", "--for=condition=Ready", f"infg/{self.name}", "--timeout=240s")
        eventually(lambda: all(map(lists_them, [self.url(), *map(self.url_of, self.pods())])))
