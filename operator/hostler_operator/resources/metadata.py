# SPDX-License-Identifier: Apache-2.0
"""The names, labels and ownership that a deployment's objects share."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

from hostler_api.api_keys import sign
from hostler_api.deployment import API_VERSION, GROUP, KIND
from hostler_operator.policy import Access

Manifest = dict[str, Any]

DEPLOYMENT_LABEL = f"{GROUP}/deployment"
REVISION_LABEL = f"{GROUP}/revision"
SLOT_LABEL = f"{GROUP}/slot"
NODES_LABEL = f"{GROUP}/nodes"
NODE_LABEL = "apps.kubernetes.io/pod-index"  # Kubernetes sets it.
SERVING_LABEL = f"{GROUP}/serving"
RESTART_ANNOTATION = f"{GROUP}/restart"
QUARANTINE_ANNOTATION = f"{GROUP}/quarantine"
PORT = 8000


@dataclass(frozen=True)
class Owner:
    """The InferenceDeployment that objects are made for. It has no uid when they are only printed."""

    kind: ClassVar[str] = KIND
    name: str
    namespace: str
    uid: str | None = None
    access: Access | None = None
    """What the present spec asks for. It overrides the `auth` that a revision was stored with."""

    @property
    def token(self) -> str | None:
        """Its internal token. The uid is random, and known only to those who may read the namespace."""
        return sign(self.uid, self.kind) if self.uid else None

    @property
    def selector(self) -> dict[str, str]:
        return {DEPLOYMENT_LABEL: self.name}

    @property
    def leaders(self) -> dict[str, str]:
        """Selects the one pod of each replica that takes requests."""
        return self.selector | {NODE_LABEL: "0"}

    @property
    def labels(self) -> dict[str, str]:
        standard = {"app.kubernetes.io/name": "hostler-engine", "app.kubernetes.io/managed-by": "hostler"}
        return standard | self.selector

    @property
    def reference(self) -> Manifest:
        return {"apiVersion": API_VERSION, "kind": self.kind, "name": self.name, "uid": self.uid}

    @property
    def controller_reference(self) -> Manifest:
        return self.reference | {"controller": True, "blockOwnerDeletion": True}

    def child(self, api_version: str, kind: str, name: str, labels: dict[str, str] | None = None) -> Manifest:
        metadata: Manifest = {
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels | (labels or {}),
        }
        if self.uid is not None:
            metadata["ownerReferences"] = [self.controller_reference]
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata}

    def owns(self, item: Manifest) -> bool:
        return is_owned_by(item, self.uid)


def name_of(item: Manifest) -> str:
    return str(item["metadata"]["name"])


def labels_of(item: Manifest) -> dict[str, str]:
    return dict(item.get("metadata", {}).get("labels") or {})


def annotations_of(item: Manifest) -> dict[str, str]:
    return dict(item["metadata"].get("annotations") or {})


def slot_of(item: Manifest) -> int:
    return int(labels_of(item)[SLOT_LABEL])


def created_at(item: Manifest) -> datetime:
    return datetime.fromisoformat(item["metadata"]["creationTimestamp"])


def is_owned_by(item: Manifest, uid: str | None) -> bool:
    return any(reference["uid"] == uid for reference in item["metadata"].get("ownerReferences", []))


def selector_text(labels: Mapping[str, str]) -> str:
    """The selector of those labels, as a list request takes it."""
    return ",".join(f"{key}={value}" for key, value in labels.items())


def pod_url(pod: Manifest, port: int = PORT) -> str:
    address = pod["status"]["podIP"]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def without_empty(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}
