# SPDX-License-Identifier: Apache-2.0
"""Why a deployment is in its state: the words of conditions, events and engine failures."""

from enum import StrEnum


class Reason(StrEnum):
    INVALID_CONFIG = "InvalidConfig"
    MODEL_NOT_FOUND = "ModelNotFound"
    MODEL_ACCESS_DENIED = "ModelAccessDenied"
    MODEL_DOWNLOAD_FAILED = "ModelDownloadFailed"
    MODEL_CACHE_FULL = "ModelCacheFull"
    UNSUPPORTED_MODEL = "UnsupportedModel"
    CORRUPT_WEIGHTS = "CorruptWeights"
    GPU_NOT_FOUND = "GPUNotFound"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    ENGINE_CRASHED = "EngineCrashed"
    ENGINE_HUNG = "EngineHung"

    # Faults that the operator sees from outside the engine.
    HOST_OUT_OF_MEMORY = "HostOutOfMemory"
    STARTUP_TIMED_OUT = "StartupTimedOut"
    UNSCHEDULABLE = "Unschedulable"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    POD_REFUSED = "PodRefused"
    POD_SETUP_FAILED = "PodSetupFailed"
    POD_EVICTED = "PodEvicted"
    POD_PREEMPTED = "PodPreempted"
    CRASH_LOOP = "CrashLoop"
    DEVICE_OUT_OF_MEMORY = "DeviceOutOfMemory"
    PREEMPTION_STORM = "PreemptionStorm"
    CACHE_TIER_FAILED = "CacheTierFailed"
    QUALIFICATION_FAILED = "QualificationFailed"
    QUALIFICATION_STALLED = "QualificationStalled"
    CANARY_FAILED = "CanaryFailed"
    ROUTING_FAILED = "RoutingFailed"
    NAME_CONFLICT = "NameConflict"
    RECONCILE_FAILED = "ReconcileFailed"

    # States with no fault of their own.
    STARTING = "Starting"
    DOWNLOADING = "Downloading"
    SERVING = "Serving"
    SCALED_TO_ZERO = "ScaledToZero"
    ROLLING_OUT = "RollingOut"
    ROLLED_BACK = "RolledBack"
    AWAITING_APPROVAL = "AwaitingApproval"
    PAUSED = "Paused"
    QUALIFYING = "Qualifying"
    QUALIFIED = "Qualified"
    PROMOTED = "Promoted"
    NOT_QUALIFIED = "NotQualified"
    SETTLED = "Settled"
    HEALTHY = "Healthy"

    # What the operator did, in events.
    REVISION_CREATED = "RevisionCreated"
    MODEL_CACHED = "ModelCached"
    REPLICA_STARTED = "ReplicaStarted"
    REPLICA_ADMITTED = "ReplicaAdmitted"
    REPLICA_STOPPED = "ReplicaStopped"
    AUTOSCALED = "Autoscaled"
    REMEDY_CHOSEN = "RemedyChosen"
    DRIFT_REPAIRED = "DriftRepaired"
