# SPDX-License-Identifier: Apache-2.0
"""The pod that runs an engine."""

import math
from fractions import Fraction

from hostler_api.deployment import DeploymentSpec
from hostler_api.durations import seconds
from hostler_api.quantity import to_number
from hostler_api.spec.model import S3_SESSION_TOKEN
from hostler_api.spec.pod import PodSettings
from hostler_api.spec.resources import GPU
from hostler_operator.resources.metadata import DEPLOYMENT_LABEL, PORT, Manifest, without_empty
from hostler_operator.resources.model_cache import CACHE_FOLDER, keep_together
from hostler_operator.resources.pod_settings import last_of_each, merge_env
from hostler_operator.resources.volumes import CA_FILE, CONFIG_FILE, shared_mounts

ENGINE_CONTAINER = "engine"
CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
# PID 1 loses a SIGTERM that comes as it starts, and would hold its GPU for the whole grace period.
UNSTARTED_GRACE_SECONDS = 10
_USER = 10001
_STARTUP_TIMEOUT = "1h"
_STARTUP_PERIOD_SECONDS = 1  # A held request waits for this probe.
_GRACE_SECONDS = 300
_EXIT_SECONDS = 15  # The end of the grace period, in which the engine flushes its tiers and exits.
_COPIED_FIELDS = (
    *("affinity", "imagePullSecrets", "nodeSelector"),
    *("priorityClassName", "runtimeClassName", "serviceAccountName"),
    *("resourceClaims", "schedulerName"),
)


def engine_container(containers: list[Manifest]) -> Manifest:
    """The engine's entry in a pod's containers or their statuses. A webhook may have put a sidecar first."""
    return next((container for container in containers if container["name"] == ENGINE_CONTAINER), {})


def container_requests(container: Manifest) -> dict[str, Fraction]:
    """What the scheduler counts for a container. A limit stands in for a request that is not set."""
    resources = container.get("resources", {})
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    return {name: to_number(amount) for name, amount in amounts.items()}


def grace_seconds(pod: PodSettings) -> int:
    return pod.termination_grace_period_seconds or _GRACE_SECONDS


def drain_seconds(pod: PodSettings) -> int:
    return grace_seconds(pod) - _EXIT_SECONDS


def pod_security(pod: PodSettings) -> Manifest:
    return {
        "runAsNonRoot": True,
        "runAsUser": pod.run_as_user or _USER,
        "runAsGroup": pod.fs_group or _USER,
        "fsGroup": pod.fs_group or _USER,
        "fsGroupChangePolicy": "OnRootMismatch",  # Or each start would visit every file of the caches.
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def pod_template(
    name: str, spec: DeploymentSpec, pod: PodSettings, mirror: str | None, config_map: str
) -> Manifest:
    """`pod` is the spec's, already merged with the chart's defaults."""
    written = pod.model_dump(exclude_unset=True)
    mounts = shared_mounts(name, spec, pod, config_map)
    volume_mounts = [*(mount.volume_mount for mount in mounts), *written.get("volumeMounts", [])]
    gpu_toleration = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
    container = {
        "name": ENGINE_CONTAINER,
        "image": pod.image,
        "imagePullPolicy": pod.image_pull_policy,
        "command": ["hostler-engine", "serve"],
        "args": [
            *(f"--config={CONFIG_FILE}", f"--port={PORT}"),
            "--termination-log=/dev/termination-log",
        ],
        "ports": [{"name": "http", "containerPort": PORT}],
        "env": merge_env(_environment(spec, pod, mirror), written.get("env", [])),
        "resources": _resources(spec, pod),
        "volumeMounts": last_of_each(volume_mounts, "mountPath"),
        **_probes(pod),
        "securityContext": CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod_spec = {
        "containers": [without_empty(container)],
        "volumes": [*(mount.volume for mount in mounts), *written.get("volumes", [])],
        "tolerations": [
            *written.get("tolerations", []),
            *([gpu_toleration] if spec.resources.has_gpu else []),
        ],
        "topologySpreadConstraints": [
            {"labelSelector": {"matchLabels": {DEPLOYMENT_LABEL: name}}} | spread
            for spread in written.get("topologySpreadConstraints", [])
        ],
        **{field: written.get(field) for field in _COPIED_FIELDS},
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace_seconds(pod),
        "securityContext": pod_security(pod),
    }
    metadata = {"labels": pod.labels, "annotations": pod.annotations}
    template = {"metadata": without_empty(metadata), "spec": without_empty(pod_spec)}
    if spec.model.cache is not None:
        keep_together(template, name, spec.model.cache)
    return template


def _resources(spec: DeploymentSpec, pod: PodSettings) -> Manifest:
    amounts = spec.resources.model_dump(exclude_unset=True, exclude={"claimed_gpus"})
    return amounts | without_empty({"claims": [{"name": claim.name} for claim in pod.resource_claims]})


def _environment(spec: DeploymentSpec, pod: PodSettings, mirror: str | None) -> list[Manifest]:
    values = {
        # The user has no entry in /etc/passwd, and torch asks for its name and home.
        "USER": "hostler",
        "HOME": "/tmp",
        "HF_HOME": f"{CACHE_FOLDER}/huggingface",
        "HOSTLER_CACHE_DIR": f"{CACHE_FOLDER}/engine",
    }
    if mirror is not None and spec.model.scheme == "hf":
        values["HF_ENDPOINT"] = mirror
    values |= spec.model.store_variables
    if pod.proxy is not None:
        direct = ",".join(["localhost", "127.0.0.1", *pod.proxy.no_proxy])
        values |= {"HTTP_PROXY": pod.proxy.url, "HTTPS_PROXY": pod.proxy.url, "NO_PROXY": direct}
    if pod.ca_bundle is not None:
        values["SSL_CERT_FILE"] = str(CA_FILE)
    # The kubelet would expand $(NAME) in a value, and turns $$ back into $.
    variables: list[Manifest] = [
        {"name": name, "value": value.replace("$", "$$")} for name, value in values.items()
    ]
    if token := spec.model.token_secret_ref:
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token.model_dump()}})
    if secret := spec.model.credentials_secret_ref:
        for name, key in spec.model.credential_keys.items():
            selector = {"name": secret.name, "key": key} | (
                {"optional": True} if name == S3_SESSION_TOKEN else {}
            )
            variables.append({"name": name, "valueFrom": {"secretKeyRef": selector}})
    return variables


def _probes(pod: PodSettings) -> Manifest:
    def probe(path: str, period: int, failures: int) -> Manifest:
        timing = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
        return {"httpGet": {"path": path, "port": "http"}, **timing}

    attempts = math.ceil(seconds(pod.startup_timeout or _STARTUP_TIMEOUT) / _STARTUP_PERIOD_SECONDS)
    startup = probe("/ready", _STARTUP_PERIOD_SECONDS, min(attempts, 2**31 - 1))
    return {
        "startupProbe": startup | {"terminationGracePeriodSeconds": UNSTARTED_GRACE_SECONDS},
        "readinessProbe": probe("/ready", period=2, failures=2),
        "livenessProbe": probe("/health", period=10, failures=15),  # Outlasts a restart in place.
    }
