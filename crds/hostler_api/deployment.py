# SPDX-License-Identifier: Apache-2.0
"""The InferenceDeployment resource."""

from typing import ClassVar, Literal

from pydantic import ConfigDict, Field

from hostler_api.engine_settings import EngineSettings
from hostler_api.kv_cache_settings import STAGING_BYTES
from hostler_api.quantity import to_bytes
from hostler_api.references import KeyReference, LabelName
from hostler_api.restart_settings import RestartPolicy
from hostler_api.rules import Rule, RuledSchema
from hostler_api.schema import Schema
from hostler_api.server_settings import ServerSettings
from hostler_api.spec.autoscaling import Autoscaling
from hostler_api.spec.kv_cache import KVCacheSpec
from hostler_api.spec.model import ModelSpec
from hostler_api.spec.pod import PodSettings
from hostler_api.spec.resources import GPU_PREFIX, Resources
from hostler_api.spec.rollout import QualificationSpec, Remediation, RolloutSettings
from hostler_api.spec.routing import Routing
from hostler_api.spec.vllm import IS_VLLM, RUNTIME_RULES, VLLMSettings
from hostler_api.status import DeploymentStatus

GROUP = "hostler.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceDeployment"
PLURAL = "inferencedeployments"

# The name is a Service's too, and a StatefulSet's name, which adds 12 characters, cannot pass 52.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$"
NAME_HINT = "must be at most 40 lower-case letters, digits and hyphens, and start with a letter"
_ENGINE_MEMORY = "512Mi"  # Less than any engine needs beside its DRAM tier.


class Auth(Schema):
    secret_ref: KeyReference
    """The Secret with the API keys, one a line. A change needs no restart. With none, nobody gets in."""


def _dram_fits(spec: "DeploymentSpec") -> bool:
    limit = spec.resources.limits.get("memory")
    tiers = spec.kv_cache.dram_bytes
    return not tiers or limit is None or tiers + to_bytes(_ENGINE_MEMORY) <= to_bytes(limit)


def _one_sequence_fits(spec: "DeploymentSpec") -> bool:
    blocks, length = spec.kv_cache.blocks, spec.engine.max_model_len
    return blocks is None or length is None or blocks * spec.kv_cache.block_size >= length


class DeploymentSpec(RuledSchema):
    """What to serve, and how. A change to what a pod runs makes a new revision."""

    model: ModelSpec
    """Where the model comes from and what it is called."""
    replicas: int = Field(default=1, ge=0, le=256)
    """How many copies of the model serve. With autoscaling, how many it begins with."""
    autoscaling: Autoscaling | None = None
    """Lets the operator choose the number of replicas. Default: off, so an HPA or KEDA may set replicas."""
    routing: Routing = Routing()
    """How requests find a replica. A change restarts none."""
    resources: Resources = Resources()
    """What each pod asks of its node."""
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
    """The API keys. Default: whoever reaches the Service may use it."""
    pod: PodSettings = PodSettings()
    """Settings of the engine's pods, over the chart's defaults."""
    rollout: RolloutSettings = RolloutSettings()
    """How one revision replaces another."""
    qualification: QualificationSpec = QualificationSpec()
    """What a revision must prove before it takes traffic."""
    remediation: Remediation = Remediation()
    """Whether the operator may mend a fault with settings that cost no quality."""
    paused: bool = False
    """True makes the operator change nothing, until it is false again. It still reports."""

    rules: ClassVar = (
        Rule(
            "kvCache.dram.size",
            f"must leave at least {_ENGINE_MEMORY} of resources.limits.memory for the engine",
            "!self.?resources.limits.memory.hasValue() || "
            "!(self.?kvCache.dram.hasValue() || self.?kvCache.nvme.hasValue()) || "
            "!(has(self.kvCache.dram) ? quantity(string(self.kvCache.dram.size)) : "
            f"quantity('{STAGING_BYTES}')).add(quantity('{_ENGINE_MEMORY}'))"
            ".isGreaterThan(quantity(string(self.resources.limits['memory'])))",
            _dram_fits,
        ),
        Rule(
            "kvCache.blocks",
            "must hold one sequence: blocks x blockSize is less than engine.maxModelLen",
            "!self.?kvCache.blocks.hasValue() || self.?engine.maxModelLen.orValue(0) <= "
            f"self.kvCache.blocks * self.kvCache.?blockSize.orValue({KVCacheSpec().block_size})",
            _one_sequence_fits,
        ),
        Rule(
            "resources.limits",
            "must ask for one NVIDIA device at most, since Hostler's engine runs a replica on one",
            f"{IS_VLLM} || !self.?resources.limits.hasValue() || self.resources.limits.all(name, "
            f"!name.startsWith('{GPU_PREFIX}') || string(self.resources.limits[name]) in ['0', '1'])",
            lambda spec: spec.runtime == "VLLM" or spec.resources.gpu_count <= 1,
        ),
        *RUNTIME_RULES,
    )


class Metadata(Schema):
    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=NAME_PATTERN, description=f"It {NAME_HINT}.")
    namespace: LabelName | None = None
    uid: str | None = None
    generation: int = 1
    annotations: dict[str, str] = Field(default={})


class InferenceDeployment(Schema):
    """A language model, served behind an OpenAI-compatible Service of the same name."""

    api_version: Literal["hostler.dev/v1alpha1"]
    kind: Literal["InferenceDeployment"]
    metadata: Metadata
    spec: DeploymentSpec
    status: DeploymentStatus = DeploymentStatus()
