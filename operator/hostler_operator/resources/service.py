# SPDX-License-Identifier: Apache-2.0
"""What stands in front of all replicas: the Service, and the disruption budget."""

from hostler_operator.resources.metadata import PORT, SERVING_LABEL, Manifest, Owner


def service(owner: Owner, suffix: str = "", **changes: object) -> Manifest:
    port = {"name": "http", "port": PORT, "targetPort": "http", "appProtocol": "http"}
    spec = {"selector": owner.leaders | {SERVING_LABEL: "true"}, "ports": [port], **changes}
    return owner.child("v1", "Service", owner.name + suffix) | {"spec": spec}


def service_url(owner: Owner) -> str:
    return f"http://{owner.name}.{owner.namespace}.svc:{PORT}/v1"


def disruption_budget(owner: Owner, stuck_pods: int = 0) -> Manifest:
    """A drain takes one replica at a time, but never waits for one that cannot start.

    Once a group has lost a pod, its others are not ready, and may go without counting.
    """
    spec = {
        "selector": {"matchLabels": owner.selector},
        "maxUnavailable": 1 + stuck_pods,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return owner.child("policy/v1", "PodDisruptionBudget", owner.name) | {"spec": spec}
