# SPDX-License-Identifier: Apache-2.0
"""The Job that downloads a revision's model. It may run wherever the replicas may, and asks for no GPU."""

import re

from hostler_api.deployment import GROUP
from hostler_operator.resources.metadata import REVISION_LABEL, Manifest, Owner, labels_of, without_empty
from hostler_operator.resources.model_cache import MODELS_FOLDER, Download
from hostler_operator.resources.pod_template import CONTAINER_SECURITY, engine_among
from hostler_operator.resources.revision import Revision

DOWNLOAD_LABEL = f"{GROUP}/download"
IMAGE_ANNOTATION = f"{GROUP}/image"
DOWNLOAD_CONTAINER = "download"
_VARIABLES = re.compile(r"USER|HOME|HF_(ENDPOINT|TOKEN)|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)")
_VOLUMES = {"hostler-cache", "hostler-ca"}
_COPIED_FIELDS = (
    *("automountServiceAccountToken", "enableServiceLinks", "imagePullSecrets", "nodeSelector"),
    *("priorityClassName", "securityContext", "serviceAccountName", "tolerations"),
)


def job_name(revision: str) -> str:
    return f"{revision}-download"


def download_job(owner: Owner, revision: Revision, download: Download, image: str) -> Manifest:
    template, pod = revision.pod_template, revision.pod_template["spec"]
    engine = engine_among(pod["containers"])
    container = {
        "name": DOWNLOAD_CONTAINER,
        "image": image,
        "command": ["hostler", "download"],
        "args": [
            *(f"--cache={MODELS_FOLDER}", f"--name={download.name}", f"--revision={download.revision}"),
            "--weights" if download.with_weights else "--no-weights",
            *("--termination-log=/dev/termination-log", download.repository),
        ],
        "env": [variable for variable in engine["env"] if _VARIABLES.fullmatch(variable["name"])],
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            "limits": {"cpu": "4", "memory": "1Gi"},
        },
        "volumeMounts": [mount for mount in engine["volumeMounts"] if mount["name"] in _VOLUMES],
        "securityContext": CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # What keeps replicas apart would keep this pod from the node that has the volume.
    affinity = {kind: terms for kind, terms in pod.get("affinity", {}).items() if kind != "podAntiAffinity"}
    spec = {
        **{field: pod.get(field) for field in _COPIED_FIELDS},
        "affinity": affinity,
        "containers": [container],
        "restartPolicy": "OnFailure",
        "volumes": [volume for volume in pod["volumes"] if volume["name"] in _VOLUMES],
    }
    # Without the deployment's label, it counts for no disruption budget or autoscaler.
    annotations = template["metadata"].get("annotations", {})
    metadata = {
        "labels": labels_of(template) | {DOWNLOAD_LABEL: revision.name},
        "annotations": {
            key: text for key, text in annotations.items() if not key.startswith("prometheus.io/")
        },
    }
    job = owner.child("batch/v1", "Job", job_name(revision.name), {REVISION_LABEL: revision.name})
    job["metadata"]["annotations"] = {IMAGE_ANNOTATION: image}
    return job | {
        "spec": {
            "backoffLimit": 2**31 - 1,  # When to give up is the rollout's decision.
            "template": {"metadata": without_empty(metadata), "spec": without_empty(spec)},
        }
    }
