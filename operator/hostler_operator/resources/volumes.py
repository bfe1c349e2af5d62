# SPDX-License-Identifier: Apache-2.0
"""What an engine's pod mounts, and where."""

import math
from dataclasses import dataclass
from pathlib import PurePosixPath

from hostler_api.deployment import DeploymentSpec
from hostler_api.quantity import to_bytes
from hostler_api.references import KeyReference
from hostler_api.schema import Schema
from hostler_api.spec.model import ModelSettings
from hostler_api.spec.pod import PodSettings
from hostler_api.spec.volumes import OWN_VOLUME_PREFIX
from hostler_operator.resources.metadata import Manifest
from hostler_operator.resources.model_cache import CACHE_FOLDER, claim_name

CONFIG_FILE = PurePosixPath("/etc/hostler/config/engine.json")
API_KEYS_FILE = PurePosixPath("/etc/hostler/auth/keys")
CA_FILE = PurePosixPath("/etc/hostler/ca/ca.crt")
NVME_FOLDER = "/var/lib/hostler/nvme"
MODEL_VOLUMES = (f"{OWN_VOLUME_PREFIX}model", f"{OWN_VOLUME_PREFIX}cache")
_MODEL_FOLDER = "/var/lib/hostler/model"
_SHARED_MEMORY_WITHOUT_LIMIT = "16Gi"


@dataclass(frozen=True)
class Mount:
    purpose: str
    path: str | PurePosixPath
    source: Manifest
    read_only: bool = False

    @property
    def volume(self) -> Manifest:
        return {"name": OWN_VOLUME_PREFIX + self.purpose, **self.source}

    @property
    def volume_mount(self) -> Manifest:
        protection = {"readOnly": True} if self.read_only else {}
        return {"name": OWN_VOLUME_PREFIX + self.purpose, "mountPath": str(self.path), **protection}


class LentVolume(Schema):
    """Storage that belongs to the deployment and serves one pod at a time: a claim, or a node's folder."""

    purpose: str
    mount_path: str
    size: str
    storage_class_name: str | None = None
    node_path: str | None = None


def shared_mounts(name: str, spec: DeploymentSpec, pod: PodSettings, config_map: str) -> list[Mount]:
    """The mounts that are the same in every replica of a revision."""
    shared_memory = str(spec.resources.limits.get("memory", _SHARED_MEMORY_WITHOUT_LIMIT))
    mounts = [
        Mount("config", CONFIG_FILE.parent, {"configMap": {"name": config_map}}, read_only=True),
        Mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}}),
        Mount("tmp", "/tmp", {"emptyDir": {}}),
    ]
    cache: Manifest = {"emptyDir": {}}
    if spec.model.cache is not None:
        cache = {"persistentVolumeClaim": {"claimName": claim_name(name, spec.model.cache)}}
    mounts.append(Mount("cache", CACHE_FOLDER, cache))
    if not spec.model.is_downloaded:
        mounts.append(Mount("model", _MODEL_FOLDER, _model_volume(spec.model), read_only=True))
    if spec.auth is not None:
        mounts.append(auth_mount(spec.auth.secret_ref))
    if pod.ca_bundle is not None:
        bundle = {"name": pod.ca_bundle.name, "items": _as_file(pod.ca_bundle, CA_FILE)}
        mounts.append(Mount("ca", CA_FILE.parent, {"configMap": bundle}, read_only=True))
    return mounts


def auth_mount(keys: KeyReference) -> Mount:
    # If it were not optional, the kubelet would keep the old keys after the Secret is deleted.
    secret = {"secretName": keys.name, "items": _as_file(keys, API_KEYS_FILE), "optional": True}
    return Mount("auth", API_KEYS_FILE.parent, {"secret": secret}, read_only=True)


def lent_volumes(spec: DeploymentSpec) -> list[LentVolume]:
    volumes = []
    if nvme := spec.kv_cache.nvme:
        volumes.append(
            LentVolume(
                purpose="nvme",
                mount_path=NVME_FOLDER,
                size=_with_room_for_the_file_system(to_bytes(nvme.size) / spec.parallelism.nodes),
                storage_class_name=nvme.storage_class_name,
                node_path=nvme.path,
            )
        )
    return volumes


def source_in_pod(model: ModelSettings) -> str:
    match model.scheme:
        case "pvc":
            return f"file://{PurePosixPath(_MODEL_FOLDER, model.location.partition('/')[2])}"
        case "file":
            return f"file://{_MODEL_FOLDER}"
        case _:
            return model.source


def _with_room_for_the_file_system(size: float) -> str:
    return f"{math.ceil(size * 1.08 / 2**20) + 64}Mi"


def _model_volume(model: ModelSettings) -> Manifest:
    if model.scheme == "pvc":
        return {"persistentVolumeClaim": {"claimName": model.location.partition("/")[0], "readOnly": True}}
    return {"hostPath": {"path": model.location, "type": "Directory"}}


def _as_file(reference: KeyReference, file: PurePosixPath) -> list[Manifest]:
    return [{"key": reference.key, "path": file.name}]
