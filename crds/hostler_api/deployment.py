# SPDX-License-Identifier: Apache-2.0
"""The InferenceDeployment resource."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from hostler_api.engine_settings import EngineSettings
from hostler_api.parallelism import Parallelism
from hostler_api.references import AnnotationKey, KeyReference, LabelKey, LabelName, LabelValue
from hostler_api.schema import RuledSchema, Schema
from hostler_api.server_settings import RestartPolicy, ServerSettings
from hostler_api.spec.autoscaling import SLEEP_RULE, Autoscaling
from hostler_api.spec.kv_cache import KVCacheSpec
from hostler_api.spec.layout_rules import LAYOUT_RULES
from hostler_api.spec.model import ModelSettings
from hostler_api.spec.pod import PodSettings
from hostler_api.spec.resources import EngineResources
from hostler_api.spec.rollout import QualificationSpec, Remediation, RolloutSettings
from hostler_api.spec.routing import Routing
from hostler_api.spec.vllm import RUNTIME_RULES, VLLMSettings
from hostler_api.status import DeploymentStatus

GROUP = "hostler.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceDeployment"
PLURAL = "inferencedeployments"

# The name is a Service's too, and a StatefulSet's name, which adds 12 characters, cannot pass 52.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$"
NAME_HINT = "must be at most 40 lower-case letters, digits and hyphens, and start with a letter"


class Auth(Schema):
    secret_ref: KeyReference
    """The Secret with the API keys, one a line. A change needs no restart. With none, nobody gets in."""
    share_prefix_cache: bool = False
    """Lets each key hit what the others have cached, and so confirm their prompts. Default: false."""


class DeploymentSpec(RuledSchema):
    """What to serve, and how. A change to what a pod runs makes a new revision."""

    model: ModelSettings
    """Where the model comes from and what it is called."""
    replicas: int = Field(default=1, ge=0, le=256)
    """How many copies of the model serve. With autoscaling, how many it begins with."""
    autoscaling: Autoscaling | None = None
    """Lets the operator choose the number of replicas. Default: off, so an HPA or KEDA may set replicas."""
    routing: Routing = Routing()
    """How requests find a replica. A change restarts none."""
    resources: EngineResources = EngineResources()
    """What each pod asks of its node."""
    parallelism: Parallelism = Parallelism()
    """How one replica spans devices and nodes. It takes tensor x pipeline devices in all."""
    runtime: Literal["Hostler", "VLLM"] = "Hostler"
    """The engine that the pods run. Default: Hostler's own. VLLM needs pod.image."""
    vllm: VLLMSettings = VLLMSettings()
    """Settings that only runtime VLLM has."""
    engine: EngineSettings = EngineSettings()
    """How the engine runs the model."""
    kv_cache: KVCacheSpec = KVCacheSpec()
    """The size, layout and tiers of the KV cache."""
    server: ServerSettings = ServerSettings()
    """How the engine answers over HTTP."""
    restart_policy: RestartPolicy = RestartPolicy()
    """How a crashed or hung engine is restarted inside its container."""
    auth: Auth | None = None
    """The API keys, for whichever revision serves. Default: whoever reaches the Service may use it."""
    pod: PodSettings = PodSettings()
    """Settings of the engine's pods, over the chart's defaults."""
    rollout: RolloutSettings = RolloutSettings()
    """How one revision replaces another."""
    qualification: QualificationSpec = QualificationSpec()
    """What a revision must prove before it takes traffic."""
    remediation: Remediation = Remediation()
    """Whether the operator may mend a fault with settings that cost no quality."""
    paused: bool = False
    """True makes the operator apply nothing but auth and routing.gateway. It still reports."""

    rules: ClassVar = (*LAYOUT_RULES, *RUNTIME_RULES, SLEEP_RULE)


class Metadata(Schema):
    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=NAME_PATTERN, description=f"It {NAME_HINT}.")
    namespace: LabelName | None = None
    uid: str | None = None
    generation: int = 1
    labels: dict[str, str] = Field(default={})
    annotations: dict[str, str] = Field(default={})


class InferenceDeployment(Schema):
    """A language model, served behind an OpenAI-compatible Service of the same name."""

    api_version: Literal["hostler.dev/v1alpha1"]
    kind: Literal["InferenceDeployment"]
    metadata: Metadata
    spec: DeploymentSpec
    status: DeploymentStatus = DeploymentStatus()


class WrittenMetadata(Metadata):
    """Metadata in a file, where an unknown key is a mistake and not an addition to Kubernetes."""

    model_config = ConfigDict(extra="forbid")

    labels: dict[LabelKey, LabelValue] = Field(default={})
    annotations: dict[AnnotationKey, str] = Field(default={})
    finalizers: list[str] = Field(default=[])
    owner_references: list[dict[str, Any]] = Field(default=[])
    managed_fields: list[dict[str, Any]] = Field(default=[])
    generate_name: str | None = None
    resource_version: str | None = None
    self_link: str | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None


class WrittenDeployment(InferenceDeployment):
    """A deployment from a file, which no API server has checked."""

    metadata: WrittenMetadata
