# SPDX-License-Identifier: Apache-2.0
"""`spec.restartPolicy`: how the supervisor mends a crashed or hung engine."""

from pydantic import Field

from hostler_api.durations import Duration, PositiveDuration
from hostler_api.schema import Schema


class RestartPolicy(Schema):
    """How a crashed or hung engine is restarted inside its container."""

    max_restarts: int = Field(default=5, ge=0, le=1000)
    """Most restarts within the window. Past them the container exits with the cause. Default: 5."""
    window: PositiveDuration = "30m"
    """How long a restart counts against maxRestarts. Default: 30m."""
    backoff: Duration = "1s"
    """The wait before a restart. It doubles with each restart in the window, up to 1m. Default: 1s."""
    hang_timeout: PositiveDuration = "2m"
    """How long requests may wait without one step ending before the engine counts as hung. Default: 2m."""
