# SPDX-License-Identifier: Apache-2.0
"""The model cache: one claim for all of a deployment's pods."""

from hostler_api.checkpoints.admission import Room
from hostler_api.defaults import Defaults
from hostler_api.deployment import GROUP, DeploymentSpec
from hostler_api.engine_config import EngineConfig
from hostler_api.engine_settings import EngineSettings
from hostler_api.schema import Schema
from hostler_api.spec.model import ModelCache, ModelSettings
from hostler_api.spec.resources import Resources
from hostler_operator.resources.comparison import short_hash
from hostler_operator.resources.metadata import Manifest, Owner, without_empty

CACHE_LABEL = f"{GROUP}/cache"
"""The label holds the deployment's name on a claim that Hostler made, and a hash of the claim's on a pod."""
CACHE_FOLDER = "/var/cache/hostler"
MODELS_FOLDER = f"{CACHE_FOLDER}/models"
CHECKS_VARIABLE = "HOSTLER_CHECKS"


class Checks(Schema):
    """What the download Job holds a model's config and tensor headers to, before any weight moves."""

    engine: EngineConfig
    room: Room


class Download(Schema):
    """What must be in the cache before a revision's replicas start."""

    repository: str
    """The hub's `owner/name`, or the whole address of another source."""
    revision: str
    """It is empty where the source alone says what to take."""
    name: str
    with_weights: bool

    @classmethod
    def of(cls, model: ModelSettings, commit: str | None, name: str, engine: EngineSettings) -> "Download":
        is_on_hub = model.scheme == "hf"
        return cls(
            repository=model.location if is_on_hub else model.source,
            revision=commit or model.revision or ("main" if is_on_hub else ""),
            name=name,
            with_weights=engine.load_format != "Dummy",
        )

    @property
    def folder(self) -> str:
        return f"{MODELS_FOLDER}/revisions/{self.name}"


def download_for(spec: DeploymentSpec, revision: str, uid: str | None, commit: str | None) -> Download | None:
    if spec.model.cache is None or not spec.model.is_downloaded:
        return None
    # A deployment that is made anew has the same revision names, and must not inherit their commits.
    return Download.of(spec.model, commit, f"{revision}-{short_hash(uid)}", spec.engine)


def download_resources(spec: DeploymentSpec, defaults: Defaults) -> Resources | None:
    """The download Job's resources. They are no part of a revision, so the present spec's apply."""
    own = spec.model.cache.resources if spec.model.cache else None
    return own or defaults.download_resources


def claim_name(deployment: str, cache: ModelCache) -> str:
    return cache.claim_name or f"{deployment}-models"


def cache_claim(owner: Owner, cache: ModelCache) -> Manifest:
    """A claim that is retained has no owner, so a later deployment of that name knows it by its label."""
    name = claim_name(owner.name, cache)
    claim = owner.child("v1", "PersistentVolumeClaim", name, {CACHE_LABEL: owner.name})
    if cache.reclaim_policy != "Delete":
        claim["metadata"].pop("ownerReferences", None)
    spec = {
        "accessModes": [cache.access_mode or "ReadWriteOnce"],
        "storageClassName": cache.storage_class_name,
        "resources": {"requests": {"storage": str(cache.size)}},
    }
    return claim | {"spec": without_empty(spec)}


def keep_together(template: Manifest, deployment: str, cache: ModelCache) -> None:
    """Keeps the pods of a single-node claim on one node, since the volume would never attach to a second."""
    if not cache.is_on_one_node:
        return
    label = {CACHE_LABEL: short_hash(claim_name(deployment, cache))}
    template["metadata"]["labels"] = template["metadata"].get("labels", {}) | label
    near = template["spec"].setdefault("affinity", {}).setdefault("podAffinity", {})
    near.setdefault("requiredDuringSchedulingIgnoredDuringExecution", []).append(
        {"labelSelector": {"matchLabels": label}, "topologyKey": "kubernetes.io/hostname"}
    )
