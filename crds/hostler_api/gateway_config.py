# SPDX-License-Identifier: Apache-2.0
"""What the operator and a gateway tell each other.

The operator writes a `GatewayConfig` into a mounted file, and reads `Activity` from each of the gateway's
pods. The file may lag by a minute, so it says nothing of which replicas are ready: the gateway finds that out
by itself, and serves on while no operator runs.
"""

from typing import Annotated

from pydantic import ConfigDict, Field

from hostler_api.durations import PositiveDuration
from hostler_api.quantity import Size
from hostler_api.schema import Schema

ADMIN_PORT = 8001
"""It serves METRICS_PATH and ACTIVITY_PATH, each under /TOKEN, where that is the config's `admin_token`.

The token is in the path, since a path is all that a pod's annotations can tell Prometheus to send.
"""
METRICS_PATH = "/metrics"
HEALTH_PATH = "/hostler/router"
ACTIVITY_PATH = "/hostler/activity"
ACTIVITY_WAIT_SECONDS = 5
"""With `?after=CURSOR`, the answer waits this long, or until a model is newly wanted."""

_Address = Annotated[str, Field(pattern=r"^[-a-zA-Z0-9.:\[\]]+:[0-9]{1,5}$")]


class KeyLimits(Schema):
    """What one key may use, at each of the gateway's replicas."""

    concurrent_requests: int | None = Field(default=None, ge=1, le=2**20)
    """Most requests in flight, held ones included. Further ones get 429. Default: no limit."""
    tokens_per_minute: int | None = Field(default=None, ge=1, le=2**40)
    """Most prompt and output tokens in a minute. Further requests get 429. Default: no limit."""


class Holding(Schema):
    """Bounds on the requests that wait for one sleeping model, at each of the gateway's replicas."""

    max_requests: int = Field(default=256, ge=1, le=2**16)
    """Most requests that wait for one model. Further ones get 429. Default: 256."""
    max_bytes: Size = "32Mi"
    """Most bytes in their bodies together. Further requests get 429. Default: 32Mi."""
    timeout: PositiveDuration = "5m"
    """How long a request waits before it gets 503. Default: 5m."""


class _Exchanged(Schema):
    """During an upgrade the writer may be newer than the reader, so unknown keys are ignored."""

    model_config = ConfigDict(extra="ignore")


class TeamKey(_Exchanged):
    name: str
    """It labels the key's usage."""
    keys_file: str
    """A mounted Secret with one key a line, all of which share the name and its limits."""
    models: list[str] | None = None
    """The deployments that it may use. None means all."""
    limits: KeyLimits = KeyLimits()


class Backend(_Exchanged):
    """One deployment, as the gateway sees it."""

    deployment: str
    names: list[str]
    """What a request may give as `model`. If two backends have a name, the first keeps it."""
    service: _Address
    """HOST:PORT of a Service that leads to the serving replicas, and learns of a change sooner than DNS."""
    replicas: _Address | None = None
    """HOST:PORT of a headless Service of the same replicas. Without it there is no prefix affinity."""
    token: str | None = Field(default=None, repr=False)
    """The deployment's internal token. Without it no replica can prove itself, and only `service` is used."""
    key_digests: list[str] | None = None
    """The keys of `spec.auth`, by `key_digest` with the config's salt. None means that the model is open.

    The gateway has no key of its own. It passes the client's key on, and the replica checks it again.
    """
    share_prefix_cache: bool = False
    max_model_len: int | None = None
    may_sleep: bool = False
    """Whether a request is held, and not refused, while no replica answers."""
    cannot_wake: str | None = None
    """Why waiting is of no use. Requests that no replica answers fail with this text."""
    obstacle: str | None = None
    """What has kept it from waking so far. A request that has waited too long fails with this text."""


class GatewayConfig(_Exchanged):
    backends: list[Backend] = Field(default=[])
    keys: list[TeamKey] | None = None
    """With None, the gateway asks for no key of its own. With an empty list, nobody gets in."""
    salt: str = ""
    admin_token: str | None = Field(default=None, repr=False)
    """What opens the admin port. With None, nothing does."""
    holding: Holding = Holding()


class ModelActivity(_Exchanged):
    held: int = 0
    """Requests that wait for a replica. Any calls for a wake."""
    in_flight: int = 0
    """Requests that are held or being answered."""
    idle_seconds: float = 0
    """The time since a request last ended, even one that `cannot_wake` refused. 0 while any is in flight."""
    held_seconds: float = 0
    """How long the oldest held request has waited."""


class Activity(_Exchanged):
    """What one of the gateway's pods has seen. Times are ages, so that no clocks need agree."""

    cursor: str
    """It changes whenever a model gets its first held request, or `cannot_wake` refuses one."""
    uptime_seconds: float
    models: dict[str, ModelActivity]
    """By deployment. One that has had no request since the pod started is left out."""
