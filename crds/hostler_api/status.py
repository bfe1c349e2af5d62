# SPDX-License-Identifier: Apache-2.0
"""An InferenceDeployment's status."""

from typing import Literal

from pydantic import Field

from hostler_api.reports import Report


class Condition(Report):
    type: str
    """Ready, Progressing or Degraded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word. The troubleshooting page lists them all."""
    message: str
    """Why, for a person."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When status last changed."""


class FailedRevision(Report):
    name: str
    """The revision that was given up."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, for a person."""


class DeploymentStatus(Report):
    """What the operator last saw."""

    observed_generation: int | None = None
    """The generation of the spec that the operator last acted on."""
    reason: str | None = None
    """The reason of the most pressing condition."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
    replicas: int = 0
    """Replicas that exist."""
    ready_replicas: int = 0
    """Replicas that take traffic."""
    updated_replicas: int = 0
    """Replicas of the target revision that take traffic."""
    selector: str | None = None
    """The label selector of the pods, for autoscalers."""
    target_revision: str | None = None
    """The revision that the spec asks for."""
    current_revision: str | None = None
    """The last revision that served alone. A failed rollout returns to it."""
    failed_revision: FailedRevision | None = None
    """Set when the target revision was given up. It is not tried again until the spec changes."""
    warm_slot: int | None = None
    """The slot of the serving replica that was stopped last. The next replica takes over its storage."""
    image: str | None = None
    """The engine image of the revision that should be serving."""
    available_image: str | None = None
    """The chart's engine image, where it differs. Change the annotation hostler.dev/restart to adopt it."""
    model_commit: str | None = None
    """The commit of an hf:// source to which that revision is pinned."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready, Progressing and Degraded."""
