# SPDX-License-Identifier: Apache-2.0
"""What the operator tells the supervisor, and the supervisor its guard."""

import json
from dataclasses import dataclass
from pathlib import Path

SETTINGS_FILE = "settings.json"
DRAINING_VARIABLE = "HOSTLER_DRAINING_FILE"
RESTARTS_VARIABLE = "HOSTLER_RESTARTS"


@dataclass(frozen=True)
class Settings:
    """Times are in seconds."""

    vllm: list[str]
    port: int
    name: str
    keys_file: str | None
    lmcache: list[str] | None
    lmcache_port: int
    disk_folder: str | None
    disk_bytes: int
    max_restarts: int
    window: float
    backoff: float
    hang_timeout: float
    drain_delay: float
    drain_seconds: float


def read_settings() -> Settings:
    return Settings(**json.loads(Path(__file__).with_name(SETTINGS_FILE).read_bytes()))
