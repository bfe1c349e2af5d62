# SPDX-License-Identifier: Apache-2.0
"""From a spec to the document that its engine reads, for a pod and for `hostler serve` alike."""

from dataclasses import dataclass
from typing import Any, Literal

from hostler_api.deployment import DeploymentSpec
from hostler_api.engine_config import EngineConfig
from hostler_api.spec.model import DOWNLOADED_SCHEMES

_PASSED_ON = {"parallelism", "engine", "kv_cache", "server", "restart_policy"}


@dataclass(frozen=True)
class EngineEnvironment:
    """What depends on where the engine runs. Paths are as the engine sees them."""

    source: str
    nvme_path: str | None
    device_without_gpu: Literal["Auto", "CPU"]
    commit: str | None = None
    api_keys_file: str | None = None
    drain_seconds: int | None = None


def engine_config(name: str, spec: DeploymentSpec, environment: EngineEnvironment) -> EngineConfig:
    config: dict[str, Any] = spec.model_dump(include=_PASSED_ON, exclude_unset=True)
    if spec.engine.speculation is None:  # The API server drops a null, so a file's counts as unset too.
        config.get("engine", {}).pop("speculation", None)
    elif spec.engine.asked_speculation is None:  # An older engine knows no method None.
        config["engine"]["speculation"] = None
    if spec.kv_cache.nvme is not None:
        volume = {"storageClassName": None, "path": environment.nvme_path}
        config["kvCache"]["nvme"] = _only_set(config["kvCache"]["nvme"] | volume)
    is_remote = environment.source.partition("://")[0] in DOWNLOADED_SCHEMES
    model = {
        "source": environment.source,
        "revision": environment.commit or spec.model.revision if is_remote else None,
        "names": spec.model.names or [name],
    }
    config |= {
        "version": 1,
        "model": _only_set(model),
        "device": "GPU" if spec.resources.has_gpu else environment.device_without_gpu,
        "apiKeysFile": environment.api_keys_file,
        "drainSeconds": environment.drain_seconds,
    }
    return EngineConfig.model_validate(_only_set(config))


def _only_set(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
