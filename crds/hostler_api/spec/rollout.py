# SPDX-License-Identifier: Apache-2.0
"""The parts of the spec that steer the operator, and are no part of a revision."""

from typing import Literal

from hostler_api.durations import PositiveDuration
from hostler_api.qualification_settings import QualificationSettings
from hostler_api.schema import Schema

Strategy = Literal["Auto", "Surge", "StopFirst"]


class RolloutSettings(Schema):
    strategy: Strategy = "Auto"
    """Surge starts a new replica before it stops an old one, and StopFirst after. Auto, the default, surges
    where the cluster has room."""
    stall_timeout: PositiveDuration = "5m"
    """How long a new replica may lack a node, an image or a volume, or its gates keep being interrupted,
    before it is given up. Default: 5m."""
    approval: Literal["Automatic", "Manual"] = "Automatic"
    """Manual holds a rollout that would stop the last serving replica until `hostler approve`."""


class Canary(Schema):
    interval: PositiveDuration
    """The time between two checks of a replica."""


class QualificationSpec(QualificationSettings):
    canary: Canary | None = None
    """Checks each serving replica again and again, and restarts one that has gone wrong. Default: off."""


class Remediation(Schema):
    enabled: bool = False
    """Whether to try smaller settings after a lack of memory or a preemption storm. Default: false."""
    allow_downtime: bool = False
    """Whether a step may stop the last serving replica. By default such a step is only offered."""
