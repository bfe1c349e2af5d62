# SPDX-License-Identifier: Apache-2.0
"""The objects of an InferenceGateway: its pods, their config, their Service and their disruption budget."""

from pathlib import PurePosixPath

from hostler_api.defaults import Defaults
from hostler_api.deployment import GROUP
from hostler_api.gateway import KIND, GatewaySpec, NamedKey
from hostler_api.gateway_config import ADMIN_PORT, METRICS_PATH, GatewayConfig, TeamKey
from hostler_api.spec.resources import Resources
from hostler_operator.resources.comparison import short_hash
from hostler_operator.resources.metadata import DEPLOYMENT_LABEL, Manifest, Owner
from hostler_operator.resources.routing import proxy_container, proxy_pod
from hostler_operator.resources.service import service
from hostler_operator.resources.volumes import Mount

GATEWAY_LABEL = f"{GROUP}/gateway"
CONFIG_ANNOTATION = f"{GROUP}/config"
METRICS_PATH_ANNOTATION = f"{GROUP}/metrics-path"
CONFIG_FILE = PurePosixPath("/etc/hostler/config/gateway.json")
_KEYS_FOLDER = PurePosixPath("/etc/hostler/keys")
_KEY_SUFFIX = ".gateway"
_RESOURCES = Resources(requests={"cpu": "100m", "memory": "128Mi"}, limits={"cpu": 2, "memory": "1Gi"})


def gateway_key(name: str) -> str:
    """What stands for a gateway in the work queue. No deployment's name has a dot."""
    return name + _KEY_SUFFIX


def gateway_of(key: str) -> str | None:
    return key.removesuffix(_KEY_SUFFIX) if key.endswith(_KEY_SUFFIX) else None


class GatewayOwner(Owner):
    """Its objects carry the deployments' label with the gateway's key, so the same watches report on them.

    Its pods do not, or Prometheus would take them for engines.
    """

    kind = KIND

    @property
    def selector(self) -> dict[str, str]:
        return {GATEWAY_LABEL: self.name}

    @property
    def pod_labels(self) -> dict[str, str]:
        return super().labels | {"app.kubernetes.io/name": "hostler-gateway"}

    @property
    def labels(self) -> dict[str, str]:
        return self.pod_labels | {DEPLOYMENT_LABEL: gateway_key(self.name)}

    @property
    def workload_name(self) -> str:
        """The name of its Deployment, its ConfigMap and its disruption budget."""
        return f"{self.name}-inference-gateway"


def team_key(key: NamedKey) -> TeamKey:
    file = _KEYS_FOLDER / key.secret_ref.name / key.secret_ref.key
    return TeamKey(name=key.name, keys_file=str(file), models=key.models, limits=key.limits)


def gateway_config_map(owner: GatewayOwner, config: GatewayConfig) -> Manifest:
    files = {CONFIG_FILE.name: config.model_dump_json(exclude_defaults=True)}
    return owner.child("v1", "ConfigMap", owner.workload_name) | {"data": files}


def gateway_service(owner: GatewayOwner) -> Manifest:
    """It leaves out the admin port."""
    return service(owner, selector=owner.selector)


def gateway_deployment(
    owner: GatewayOwner, spec: GatewaySpec, keys: list[NamedKey], defaults: Defaults
) -> Manifest:
    """`keys` are those of the spec that the chart allows.

    Each Secret is mounted whole, so that a new key in a known Secret restarts no pod. It is optional, or the
    kubelet would keep the old keys after the Secret is deleted.
    """
    mounts = [Mount("config", CONFIG_FILE.parent, {"configMap": {"name": owner.workload_name}}, True)]
    for name in sorted({key.secret_ref.name for key in keys}):
        source = {"secret": {"secretName": name, "optional": True}}
        mounts.append(Mount(f"keys-{short_hash(name)}", _KEYS_FOLDER / name, source, read_only=True))
    arguments = [f"--config={CONFIG_FILE}"]
    container = proxy_container("gateway", "gateway", arguments, spec.resources or _RESOURCES, defaults)
    container["ports"].append({"name": "admin", "containerPort": ADMIN_PORT})
    container["volumeMounts"] = [mount.volume_mount for mount in mounts]
    selector = {"matchLabels": owner.selector}
    pod = proxy_pod(container, defaults.pod, selector) | {"volumes": [mount.volume for mount in mounts]}
    metadata = {"labels": owner.pod_labels, "annotations": _scrape_annotations(owner, defaults)}
    return owner.child("apps/v1", "Deployment", owner.workload_name) | {
        "spec": {
            "replicas": spec.replicas,
            "selector": selector,
            "template": {"metadata": metadata, "spec": pod},
        }
    }


def _scrape_annotations(owner: GatewayOwner, defaults: Defaults) -> dict[str, str]:
    """Prometheus reads them from the API server, which a client of the gateway cannot."""
    path = f"/{owner.token}{METRICS_PATH}"
    annotations = {METRICS_PATH_ANNOTATION: path}
    if defaults.pod.annotations.get("prometheus.io/scrape") == "true":
        annotations |= {
            "prometheus.io/scrape": "true",
            "prometheus.io/port": str(ADMIN_PORT),
            "prometheus.io/path": path,
        }
    return annotations


def gateway_budget(owner: GatewayOwner, replicas: int) -> Manifest:
    spec = {
        "selector": {"matchLabels": owner.selector},
        "minAvailable": replicas - 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return owner.child("policy/v1", "PodDisruptionBudget", owner.workload_name) | {"spec": spec}
