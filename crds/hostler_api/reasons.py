# SPDX-License-Identifier: Apache-2.0
"""Why a deployment is in its state: the words of conditions, events and engine failures."""

from enum import StrEnum


class Reason(StrEnum):
    INVALID_CONFIG = "InvalidConfig"
    MODEL_NOT_FOUND = "ModelNotFound"
    MODEL_ACCESS_DENIED = "ModelAccessDenied"
    MODEL_DOWNLOAD_FAILED = "ModelDownloadFailed"
    UNSUPPORTED_MODEL = "UnsupportedModel"
    CORRUPT_WEIGHTS = "CorruptWeights"
    GPU_NOT_FOUND = "GPUNotFound"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    ENGINE_CRASHED = "EngineCrashed"
    ENGINE_HUNG = "EngineHung"
