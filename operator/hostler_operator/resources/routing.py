# SPDX-License-Identifier: Apache-2.0
"""The routers, the Services behind them, and the HTTPRoute. None is part of a revision."""

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.defaults import Defaults
from hostler_api.deployment import GROUP
from hostler_api.gateway_config import HEALTH_PATH
from hostler_api.spec.pod import PodSettings
from hostler_api.spec.resources import Resources
from hostler_api.spec.routing import GatewayReference, Routing
from hostler_operator.resources.metadata import PORT, Manifest, Owner, name_of, without_empty
from hostler_operator.resources.pod_settings import helper_image
from hostler_operator.resources.pod_template import CONTAINER_SECURITY, grace_seconds, pod_security
from hostler_operator.resources.service import service

ROUTER_LABEL = f"{GROUP}/router"
_ROUTERS = 2
_RESOURCES = Resources(requests={"cpu": "50m", "memory": "128Mi"}, limits={"cpu": "500m", "memory": "512Mi"})


def front_service(owner: Owner, through_routers: bool) -> Manifest:
    return service(owner, selector={ROUTER_LABEL: owner.name}) if through_routers else service(owner)


def back_services(owner: Owner) -> list[Manifest]:
    """The headless Service by which the routers find replicas, and the one that they fall back on."""
    return [service(owner, "-replicas", clusterIP="None"), service(owner, "-direct")]


def routers(owner: Owner, routing: Routing, pod: PodSettings, defaults: Defaults, desired: int) -> Manifest:
    """The Deployment of the routers. `desired` is the number of replicas: with none, no router holds quota.

    The routers' pods lack the deployment's label, so no disruption budget or autoscaler counts them.
    """
    resources = routing.resources or defaults.router_resources or _RESOURCES
    headless, direct = back_services(owner)
    domain = f"{owner.namespace}.svc"
    selector = {"matchLabels": {ROUTER_LABEL: owner.name}}
    arguments = [f"--replicas={name_of(headless)}.{domain}", f"--fallback={name_of(direct)}.{domain}"]
    container = proxy_container("router", "route", arguments, resources, defaults)
    if owner.token is not None:
        container["env"] = [{"name": TOKEN_VARIABLE, "value": owner.token}]
    labels = selector["matchLabels"] | {"app.kubernetes.io/name": "hostler-router"}
    return owner.child("apps/v1", "Deployment", f"{owner.name}-router") | {
        "spec": {
            "replicas": _ROUTERS if desired else 0,
            "selector": selector,
            "template": {"metadata": {"labels": labels}, "spec": proxy_pod(container, pod, selector)},
        }
    }


def proxy_container(
    name: str, command: str, arguments: list[str], resources: Resources, defaults: Defaults
) -> Manifest:
    """The container of a router or of a gateway."""
    probe = {"httpGet": {"path": HEALTH_PATH, "port": "http"}, "timeoutSeconds": 5}
    return {
        "name": name,
        "image": helper_image(defaults),
        "command": ["hostler", command],
        "args": arguments,
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": resources.model_dump(exclude_unset=True),
        "readinessProbe": probe | {"periodSeconds": 2},
        "livenessProbe": probe | {"periodSeconds": 20, "failureThreshold": 6},
        "securityContext": CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def proxy_pod(container: Manifest, pod: PodSettings, selector: Manifest) -> Manifest:
    """The spec of its pod, which keeps away from the others that `selector` finds."""
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    spec = {
        "containers": [container],
        "imagePullSecrets": [secret.model_dump() for secret in pod.image_pull_secrets],
        "tolerations": [toleration.model_dump(exclude_unset=True) for toleration in pod.tolerations],
        "topologySpreadConstraints": [spread | {"labelSelector": selector}],
        "serviceAccountName": pod.service_account_name,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace_seconds(pod),
        "securityContext": pod_security(pod),
    }
    return without_empty(spec)


def http_route(owner: Owner, gateway: GatewayReference) -> Manifest:
    parent = {"name": gateway.name, "namespace": gateway.namespace, "sectionName": gateway.section_name}
    rule = {
        "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],  # /metrics needs no key.
        "backendRefs": [{"name": owner.name, "port": PORT}],
        "timeouts": {"request": "0s"},  # A gateway's own limit would cut long streams.
    }
    spec = {"parentRefs": [without_empty(parent)], "hostnames": gateway.hostnames, "rules": [rule]}
    return owner.child("gateway.networking.k8s.io/v1", "HTTPRoute", owner.name) | {
        "spec": without_empty(spec)
    }
