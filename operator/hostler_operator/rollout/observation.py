# SPDX-License-Identifier: Apache-2.0
"""From the objects in the cluster to what the planner is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from hostler_api.deployment import DeploymentSpec, InferenceDeployment
from hostler_api.durations import seconds
from hostler_api.reasons import Reason
from hostler_operator.health.diagnosis import Fault, condition_of, diagnose, is_ready
from hostler_operator.resources.metadata import (
    QUARANTINE_ANNOTATION,
    REVISION_LABEL,
    SERVING_LABEL,
    SLOT_LABEL,
    Manifest,
    labels_of,
    name_of,
)
from hostler_operator.resources.pod_template import engine_among
from hostler_operator.resources.replica import replica_name
from hostler_operator.resources.revision import Revision
from hostler_operator.rollout.state import Observation, Replica

_OVERDUE = timedelta(seconds=60)


@dataclass
class Children:
    """A deployment's objects, by kind and name."""

    objects: dict[str, dict[str, Manifest]]
    latest_events: dict[str, Manifest] = field(default_factory=dict)
    """By the name of the StatefulSet that each one explains."""

    def __getitem__(self, kind: str) -> dict[str, Manifest]:
        return self.objects.get(kind, {})

    def pod_of(self, stateful_set: Manifest) -> Manifest | None:
        pod = self["Pod"].get(f"{name_of(stateful_set)}-0")
        owners = pod["metadata"].get("ownerReferences", []) if pod else []
        return pod if any(owner["uid"] == stateful_set["metadata"]["uid"] for owner in owners) else None

    def stateful_set_of(self, replica: Replica) -> Manifest:
        return self["StatefulSet"][replica_name(replica.revision, replica.slot)]

    def running_pod_of(self, replica: Replica) -> Manifest | None:
        """The pod, if it has an address and has not been told to stop."""
        pod = self.pod_of(self.stateful_set_of(replica))
        return (
            pod if pod and pod["status"].get("podIP") and "deletionTimestamp" not in pod["metadata"] else None
        )

    @property
    def replica_sets(self) -> list[Manifest]:
        return [item for item in self["StatefulSet"].values() if "deletionTimestamp" not in item["metadata"]]

    @property
    def leaving_pods(self) -> list[Manifest]:
        """Pods whose replica has been stopped."""
        held = [name_of(pod) for item in self.replica_sets if (pod := self.pod_of(item))]
        return [
            pod
            for name, pod in self["Pod"].items()
            if name not in held and pod["metadata"].get("ownerReferences") and SLOT_LABEL in labels_of(pod)
        ]


def observe(
    deployment: InferenceDeployment,
    target: Revision,
    children: Children,
    symptoms: Mapping[str, Fault],
    now: datetime,
) -> Observation:
    """`symptoms` are the faults that metrics show, by the pod's uid."""
    spec, current = deployment.spec, deployment.status.current_revision
    leaving = children.leaving_pods
    return Observation(
        desired=spec.replicas,
        target=target.name,
        current=current if current in children["ControllerRevision"] else None,
        failed=deployment.status.failed_revision,
        warm_slot=deployment.status.warm_slot,
        strategy=spec.rollout.strategy,
        replicas=tuple(_replica(item, spec, children, symptoms, now) for item in children.replica_sets),
        draining_slots=frozenset(slot_of(pod) for pod in leaving if not _is_lost(pod, now)),
        lost_slots=frozenset(slot_of(pod) for pod in leaving if _is_lost(pod, now)),
        lends_volumes=bool(target.lent_volumes),
        paused=spec.paused,
    )


def slot_of(item: Manifest) -> int:
    return int(labels_of(item)[SLOT_LABEL])


def _replica(
    stateful_set: Manifest,
    spec: DeploymentSpec,
    children: Children,
    symptoms: Mapping[str, Fault],
    now: datetime,
) -> Replica:
    identity = stateful_set["spec"]["selector"]["matchLabels"]  # Unlike labels, nobody can change it.
    slot = int(identity[SLOT_LABEL])
    pod = children.pod_of(stateful_set)
    ready = pod is not None and is_ready(pod)
    quarantine = spec.qualification.canary and stateful_set["metadata"].get("annotations", {}).get(
        QUARANTINE_ANNOTATION
    )
    fault = (
        diagnose(pod, children.latest_events.get(name_of(stateful_set)))
        or (Fault(Reason.CANARY_FAILED, quarantine) if quarantine else None)
        or (symptoms.get(pod["metadata"]["uid"]) if pod else None)
    )
    age = now - datetime.fromisoformat((pod or stateful_set)["metadata"]["creationTimestamp"])
    stalled = (
        fault is not None and fault.blocked and age.total_seconds() > seconds(spec.rollout.stall_timeout)
    )
    asked = engine_among(stateful_set["spec"]["template"]["spec"]["containers"]).get("resources", {})
    holds_claims = any(
        slot_of(claim) == slot and claim["status"].get("phase") == "Bound"
        for claim in children["PersistentVolumeClaim"].values()
    )
    return Replica(
        revision=identity[REVISION_LABEL],
        slot=slot,
        admitted=labels_of(stateful_set["spec"]["template"]).get(SERVING_LABEL) == "true",
        ready=ready,
        serving=ready and labels_of(pod or {}).get(SERVING_LABEL) == "true",
        fault=fault,
        stalled=stalled,
        pinned=stalled and holds_claims and fault is not None and fault.pinned_by_volume,
        lost=pod is not None and _is_lost(pod, now),
        resources=frozenset(asked.get("limits", {}) | asked.get("requests", {})),
        quarantined=bool(quarantine),
    )


def _is_lost(pod: Manifest, now: datetime) -> bool:
    """No kubelet confirms the end of a pod on a lost node, so its StatefulSet would wait for ever."""
    deadline = pod["metadata"].get("deletionTimestamp")
    if deadline is None:
        return False
    node_is_gone = condition_of(pod, "Ready").get("status") != "True" and (
        condition_of(pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager"
    )
    return node_is_gone or now > datetime.fromisoformat(deadline) + _OVERDUE
