# SPDX-License-Identifier: Apache-2.0
"""Holds a manifest to the chart's `defaults.allow` and `defaults.require`."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from pydantic import ValidationError

from hostler_api.defaults import Defaults
from hostler_api.deployment import Auth, DeploymentSpec
from hostler_api.gateway import GatewaySpec
from hostler_api.references import KeyReference
from hostler_api.spec.model import STORE_VARIABLE_PREFIXES
from hostler_api.spec.pod import QUEUE_LABEL, PodSettings
from hostler_api.spec.routing import GatewayReference
from hostler_api.spec.scheduling import Affinity
from hostler_api.spec.volumes import Volume

_EVERY = "*"
QUEUE_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
_MAX_NAMED = 3
_NEEDS_AUTH = "spec.auth: the chart's defaults.require.auth asks for API keys. Name a Secret that holds them."
_NEEDS_GATES = "spec.qualification.enabled: the chart's defaults.require.qualification asks for the gates."
OPEN_ROUTE = (
    "spec.routing.gateway: with no spec.auth, whoever reaches the Gateway could use the model. "
    "Set auth, or routing.gateway.allowUnauthenticated: true."
)
_OPEN_GATEWAY = (
    "spec.route: with no spec.keys, whoever reaches the Gateway could use every model that has no auth. "
    "Set keys, or route.allowUnauthenticated: true."
)


class Usage(NamedTuple):
    """A value that a field of the spec uses, with the list of `defaults.allow` that must allow it."""

    field: str
    allowance: str
    value: str | None


@dataclass(frozen=True)
class Access:
    """Who may use a deployment, and through which Gateway. By default, nobody may."""

    is_open: bool = False
    secret: KeyReference | None = None
    shares_cache: bool = False
    refusal: str | None = None
    """Why the deployment is neither open nor has a Secret."""
    gateway: GatewayReference | None = None
    route_refusal: str | None = None
    """Why the deployment lacks the Gateway that its spec names."""
    token: str | None = None
    """The internal token, which only a deployment that exists in a cluster has."""


def access_of(
    spec: Mapping[str, Any], defaults: Defaults, namespace: str, granted: Collection[str] = ()
) -> Access:
    """Reads the spec unparsed, so that a fault in another field cannot keep a deployment open.

    `granted` names the Secrets that the deployment was allowed earlier.
    """
    access = _keys_of(spec.get("auth"), defaults, granted)
    if (written := spec.get("routing", {}).get("gateway")) is None:
        return access
    try:
        gateway = GatewayReference.model_validate(written)
    except ValidationError:
        return replace(access, route_refusal="spec.routing.gateway is invalid.")
    refusal = _route_refusal("routing.gateway", gateway, defaults, namespace)
    if refusal is None and spec.get("auth") is None and not gateway.allow_unauthenticated:
        refusal = OPEN_ROUTE
    return replace(access, route_refusal=refusal) if refusal else replace(access, gateway=gateway)


def gateway_access(spec: GatewaySpec, defaults: Defaults, namespace: str) -> Access:
    """Through which Gateway an InferenceGateway may be reached."""
    if spec.route is None:
        return Access()
    refusal = _route_refusal("route", spec.route, defaults, namespace)
    if refusal is None and spec.keys is None and not spec.route.allow_unauthenticated:
        refusal = _OPEN_GATEWAY
    return Access(route_refusal=refusal) if refusal else Access(gateway=spec.route)


def secret_refusal(field: str, secret: str, defaults: Defaults) -> str | None:
    return _refusal([Usage(field, "secrets", secret)], defaults)


def _route_refusal(field: str, gateway: GatewayReference, defaults: Defaults, namespace: str) -> str | None:
    """On a shared Gateway, a route can take the requests for another namespace's host."""
    if gateway.namespace in (None, namespace):
        return None
    return _refusal([Usage(field, "gateways", f"{gateway.namespace}/{gateway.name}")], defaults)


def _keys_of(written: object, defaults: Defaults, granted: Collection[str]) -> Access:
    if written is None:
        return Access(refusal=_NEEDS_AUTH) if defaults.require.auth else Access(is_open=True)
    try:
        auth = Auth.model_validate(written)
    except ValidationError:
        return Access(refusal="spec.auth is invalid.")
    if auth.secret_ref.name not in granted and (refusal := _refusal([_usage_of_auth(auth)], defaults)):
        return Access(refusal=refusal)
    return Access(secret=auth.secret_ref, shares_cache=auth.share_prefix_cache)


def pod_refusal(spec: DeploymentSpec, defaults: Defaults, namespace: str) -> str | None:
    """Why no pod may be made of this spec."""
    if defaults.require.auth and spec.auth is None:
        return _NEEDS_AUTH
    if defaults.require.qualification and not spec.qualification.enabled:
        return _NEEDS_GATES
    # Repeating one of the chart's settings gains nothing. Its volumes, though, may be read-only,
    # and a toleration is more than its key.
    further = [item for item in spec.pod.tolerations if item not in defaults.pod.tolerations]
    queue = spec.pod.queue_name or defaults.pod.queue_name  # A priority counts in the chart's queue too.
    own = spec.pod.model_copy(update={"tolerations": further, "queue_name": queue})
    usages = [*_usages_of_spec(spec), *_usages_of_pod(own, namespace)]
    charts = defaults.pod.model_copy(update={"volumes": [], "env": [], "annotations": {}, "tolerations": []})
    granted = set(_usages_of_pod(charts, namespace))
    return _refusal((usage for usage in usages if usage not in granted), defaults) or _remounted(
        spec, defaults
    )


def may_call_store(spec: DeploymentSpec, defaults: Defaults) -> bool:
    """Whether the operator may itself ask the model's store, and would get the answers that pods do."""
    origin = spec.model.store_origin
    is_set_by_env = any(
        item.name.startswith(STORE_VARIABLE_PREFIXES) for item in (*defaults.pod.env, *spec.pod.env)
    )
    return origin is not None and is_allowed(origin, defaults.allow.model_stores) and not is_set_by_env


def is_allowed(value: str, patterns: Iterable[str]) -> bool:
    allowed = False
    for pattern in patterns:
        refuses = pattern.startswith("!")
        unclosed = re.sub(r"(?<=[^:/])/+$", "", pattern.removeprefix("!"))  # as `_normalized` leaves a path
        only_stars = re.sub(r"[?[]", r"[\g<0>]", unclosed)
        if fnmatchcase(value, only_stars) or (refuses and value == _EVERY):
            allowed = not refuses
    return allowed


def _refusal(usages: Iterable[Usage], defaults: Defaults) -> str | None:
    allowances = defaults.allow.model_dump()
    refused = [
        f"spec.{field}: {value[:120]!r} is not in the chart's defaults.allow.{allowance}."
        for field, allowance, value in dict.fromkeys(usages)
        if value is not None and not is_allowed(value, allowances[allowance])
    ]
    if not refused:
        return None
    more = [f"Nor are {len(refused) - _MAX_NAMED} more."] if len(refused) > _MAX_NAMED else []
    return " ".join([*refused[:_MAX_NAMED], *more, "Leave it out, or ask whoever installed Hostler."])


def _remounted(spec: DeploymentSpec, defaults: Defaults) -> str | None:
    """Mounted anew, one of the chart's volumes would lose its readOnly or its subPath."""
    own = {volume.name for volume in spec.pod.volumes}
    mounted = {mount.name for mount in spec.pod.volume_mounts} - own
    volumes = [volume for volume in defaults.pod.volumes if volume.name in mounted]
    usages = (
        usage._replace(field="pod.volumeMounts") for item in volumes for usage in _usages_of_volume(item)
    )
    return _refusal(usages, defaults)


def _usages_of_spec(spec: DeploymentSpec) -> Iterator[Usage]:
    if spec.model.scheme == "file":
        yield Usage("model.source", "modelPaths", _normalized(spec.model.location))
    if spec.kv_cache.nvme and spec.kv_cache.nvme.path:
        yield Usage("kvCache.nvme.path", "nvmePaths", _normalized(spec.kv_cache.nvme.path))
    if spec.model.token_secret_ref:
        yield Usage("model.tokenSecretRef", "secrets", spec.model.token_secret_ref.name)
    if spec.model.credentials_secret_ref:
        yield Usage("model.credentialsSecretRef", "secrets", spec.model.credentials_secret_ref.name)
    if spec.auth:
        yield _usage_of_auth(spec.auth)


def _usage_of_auth(auth: Auth) -> Usage:
    return Usage("auth.secretRef", "secrets", auth.secret_ref.name)


def _usages_of_pod(pod: PodSettings, namespace: str) -> Iterator[Usage]:
    yield Usage("pod.image", "images", pod.image)
    yield Usage("pod.serviceAccountName", "serviceAccounts", pod.service_account_name)
    yield Usage("pod.priorityClassName", "priorityClasses", pod.priority_class_name)
    yield Usage("pod.runtimeClassName", "runtimeClasses", pod.runtime_class_name)
    yield Usage("pod.schedulerName", "schedulers", pod.scheduler_name)
    yield Usage("pod.queueName", "queues", pod.queue_name)
    yield Usage("pod.labels", "queues", pod.labels.get(QUEUE_LABEL))
    if pod.queue_name:
        yield Usage("pod.labels", "priorityClasses", pod.labels.get(QUEUE_PRIORITY_LABEL))
    for claim in pod.resource_claims:
        yield Usage("pod.resourceClaims", "resourceClaims", claim.resource_claim_name)
        yield Usage("pod.resourceClaims", "claimTemplates", claim.resource_claim_template_name)
    for spread in pod.topology_spread_constraints:
        yield Usage("pod.topologySpreadConstraints", "topologyKeys", spread.topology_key)
    yield from (Usage("pod.tolerations", "tolerations", item.key or _EVERY) for item in pod.tolerations)
    yield from (Usage("pod.annotations", "annotations", key) for key in pod.annotations)
    yield from (Usage("pod.imagePullSecrets", "secrets", secret.name) for secret in pod.image_pull_secrets)
    for variable in pod.env:
        yield Usage("pod.env", "env", variable.name)
        if variable.value_from and variable.value_from.secret_key_ref:
            yield Usage("pod.env", "secrets", variable.value_from.secret_key_ref.name)
    for volume in pod.volumes:
        yield from _usages_of_volume(volume)
    for other in sorted(set(_namespaces_in(pod.affinity or Affinity())) - {namespace}):
        yield Usage("pod.affinity", "affinityNamespaces", other)


def _usages_of_volume(volume: Volume) -> Iterator[Usage]:
    if volume.host_path:
        yield Usage("pod.volumes", "hostPaths", _normalized(volume.host_path.path))
    if volume.nfs:
        yield Usage("pod.volumes", "nfsExports", f"{volume.nfs.server}:{_normalized(volume.nfs.path)}")
    if volume.secret:
        yield Usage("pod.volumes", "secrets", volume.secret.secret_name)
    if volume.csi:
        yield Usage("pod.volumes", "csiDrivers", volume.csi.driver)
        if volume.csi.node_publish_secret_ref:
            yield Usage("pod.volumes", "secrets", volume.csi.node_publish_secret_ref.name)


def _namespaces_in(affinity: Affinity) -> Iterator[str]:
    for rules in filter(None, (affinity.pod_affinity, affinity.pod_anti_affinity)):
        preferred = rules.preferred_during_scheduling_ignored_during_execution
        required = rules.required_during_scheduling_ignored_during_execution
        for term in (*required, *(item.pod_affinity_term for item in preferred)):
            yield from term.namespaces if term.namespace_selector is None else [_EVERY]


def _normalized(path: str) -> str:
    """The path without a closing slash. The schema has refused `..` already."""
    return str(PurePosixPath(path))
