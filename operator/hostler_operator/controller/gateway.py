# SPDX-License-Identifier: Apache-2.0
"""The reconcile of an InferenceGateway: its config from the namespace's deployments, its pods, its route."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

import httpx
from pydantic import ValidationError

from hostler_api import deployment
from hostler_api.api_keys import key_digest, parse_keys
from hostler_api.defaults import Defaults
from hostler_api.durations import seconds
from hostler_api.errors import HostlerError
from hostler_api.gateway import GatewaySpec, GatewayStatus, InferenceGateway, NamedKey
from hostler_api.gateway_config import ADMIN_PORT, Backend, GatewayConfig
from hostler_api.reasons import Reason
from hostler_api.references import KeyReference
from hostler_api.status import NameConflict, RoutingStatus
from hostler_operator.backends import assign_names, backend_of, conflict_fault
from hostler_operator.controller.access import MAX_DIGESTS, missing_keys_fault, read_secret
from hostler_operator.controller.activity import ActivityMonitor
from hostler_operator.controller.namespaces import NamespaceState
from hostler_operator.controller.routing import RoutingReconciler, start_failure, with_spec_hash
from hostler_operator.controller.writer import ObjectWriter
from hostler_operator.health.diagnosis import Fault, error_message
from hostler_operator.kube.client import ApiError, KubeClient
from hostler_operator.manifests import parse
from hostler_operator.policy import access_of, gateway_access, secret_refusal
from hostler_operator.resources import gateway as objects
from hostler_operator.resources.comparison import short_hash
from hostler_operator.resources.metadata import (
    Manifest,
    annotations_of,
    labels_of,
    name_of,
    pod_url,
    selector_text,
)
from hostler_operator.resources.service import service_url
from hostler_operator.rollout.children import Children, has_own_address
from hostler_operator.rollout.conditions import Finding, to_conditions
from hostler_operator.semaphore import Released
from hostler_operator.settings import Timers

# Each change of a deployment has all of them listed again. That may take at most a fifth of the time.
_REST_PER_SECOND_OF_WORK = 4
_MAX_REST_SECONDS = 5


class GatewayController:
    """One gateway's reconciles, and what lasts between them."""

    def __init__(
        self,
        api: KubeClient,
        owner: objects.GatewayOwner,
        namespace: NamespaceState,
        *,
        defaults: Defaults,
        timers: Timers,
        http: httpx.AsyncClient,
        released: Released,
    ) -> None:
        self.owner = owner
        self.activity = ActivityMonitor(http, str(owner.token), partial(namespace.set_held, owner.name))
        self._api = api
        self._namespace = namespace
        self._defaults = defaults
        self._timers = timers
        self._released = released
        self._rest_until = 0.0
        self._digests: dict[KeyReference, list[str]] = {}
        self._digests_expire = 0.0

    async def rest(self) -> None:
        """Comes before the gateway is read, so that one reconcile sees all the changes of the meantime."""
        if (delay := self._rest_until - time.monotonic()) > 0:
            async with self._released():
                await asyncio.sleep(delay)

    async def reconcile(self, document: Manifest) -> float:
        """Returns the seconds until the next reconcile is due. No watch reports on Secrets or routes."""
        began = time.monotonic()
        writer = ObjectWriter(self._api, self.owner, labels_of(document))
        before = GatewayStatus.model_validate(document.get("status", {}))
        pods = await self._api.list_objects(
            "Pod", self.owner.namespace, labelSelector=selector_text(self.owner.selector)
        )
        # A pod that drains may still hold requests.
        self.activity.follow([pod_url(pod, ADMIN_PORT) for pod in pods if has_own_address(pod)])
        is_settled = False
        try:
            spec = parse(InferenceGateway, document, "The spec").spec
            status, fault, is_settled = await self._apply(writer, spec, before, pods)
        except (HostlerError, ApiError) as error:
            if isinstance(error, ApiError) and (error.is_cured_by_retry or error.is_transient):
                raise
            reason = error.reason if isinstance(error, HostlerError) else Reason.RECONCILE_FAILED
            status, fault = before, Fault(reason, error_message(error))
        status = _with_conditions(status, fault, document["metadata"]["generation"])
        await writer.write_status(status, before)
        self._namespace.note_gateway(self.owner.name, status.name_conflicts)
        now = time.monotonic()
        self._rest_until = now + min(_MAX_REST_SECONDS, _REST_PER_SECOND_OF_WORK * (now - began))
        return seconds(self._timers.key_sync_interval if is_settled else self._timers.requeue_interval)

    async def _apply(
        self, writer: ObjectWriter, spec: GatewaySpec, before: GatewayStatus, pods: list[Manifest]
    ) -> tuple[GatewayStatus, Fault | None, bool]:
        """Returns the status, the most pressing fault, and whether the gateway has settled."""
        owner = self.owner
        access = gateway_access(spec, self._defaults, owner.namespace)
        routing = RoutingReconciler(writer, Children({}), RoutingStatus(gateway=before.route))
        if access.gateway is None:  # A route goes before the gateway opens, and comes after it has closed.
            await routing.reconcile_route(access, may_be_unrecorded=True)
        await _ensure(writer, objects.gateway_service(owner))

        keys, keys_fault = await self._allowed_keys(writer, spec.keys or [])
        backends, conflicts = await self._backends(writer)
        config = GatewayConfig(
            backends=backends,
            keys=None if spec.keys is None else [objects.team_key(key) for key in keys],
            salt=str(owner.uid),
            admin_token=owner.token,
            holding=spec.holding,
        )
        config_map = objects.gateway_config_map(owner, config)
        await _ensure(writer, config_map)
        await self._refresh_mounts(pods, short_hash(config_map["data"]))
        wanted = objects.gateway_deployment(owner, spec, keys, self._defaults)
        workload = await _ensure(writer, with_spec_hash(wanted))
        await _ensure(writer, objects.gateway_budget(owner, spec.replicas))
        if access.gateway is not None:
            await routing.reconcile_route(access, may_be_unrecorded=False)

        status = GatewayStatus(
            url=service_url(owner),
            ready_replicas=workload.get("status", {}).get("readyReplicas", 0),
            models=len(backends),
            name_conflicts=conflicts,
            route=routing.status.gateway if routing.status else None,
            conditions=before.conditions,
        )
        failure = start_failure(workload)
        pods_fault = Fault(Reason.ROUTING_FAILED, f"Its pods do not start: {failure}") if failure else None
        fault = pods_fault or keys_fault or routing.fault or conflict_fault(conflicts)
        is_settled = routing.is_settled and not keys_fault and status.ready_replicas == len(pods) > 0
        return status, fault, is_settled

    async def _allowed_keys(
        self, writer: ObjectWriter, keys: list[NamedKey]
    ) -> tuple[list[NamedKey], Fault | None]:
        """Returns the keys whose Secrets may be mounted, and why some key lets nobody in."""
        if time.monotonic() >= self._digests_expire:
            self._digests = {}
            self._digests_expire = time.monotonic() + seconds(self._timers.key_sync_interval)
        allowed = []
        faults = []
        for key in keys:
            secret = key.secret_ref
            if refusal := secret_refusal("keys.secretRef", secret.name, self._defaults):
                faults.append(Fault(Reason.POD_REFUSED, f"The key {key.name} lets nobody in. {refusal}"))
                continue
            allowed.append(key)
            if not await self._digests_of(writer, secret):
                faults.append(missing_keys_fault(secret, f"the key {key.name} lets nobody in"))
        return allowed, next(iter(faults), None)

    async def _backends(self, writer: ObjectWriter) -> tuple[list[Backend], list[NameConflict]]:
        namespace = self.owner.namespace
        listed = await self._api.list_objects(deployment.KIND, namespace)
        deployments = [item for item in listed if "deletionTimestamp" not in item["metadata"]]
        names, conflicts = assign_names(deployments, await self._stored_backends())
        backends = []
        for item in sorted(deployments, key=name_of):
            if name_of(item) not in names:
                continue
            access = access_of(item["spec"], self._defaults, namespace)
            digests = await self._digests_of(writer, access.secret) if access.secret else []
            if backend := backend_of(item, names[name_of(item)], access, digests):
                backends.append(backend)
        return backends, conflicts

    async def _stored_backends(self) -> list[Backend]:
        """The config is the record of which deployment has had each name."""
        stored = await self._api.get("ConfigMap", self.owner.namespace, self.owner.workload_name) or {}
        with contextlib.suppress(KeyError, ValidationError):
            return GatewayConfig.model_validate_json(stored["data"][objects.CONFIG_FILE.name]).backends
        return []

    async def _digests_of(self, writer: ObjectWriter, secret: KeyReference) -> list[str]:
        """A Secret that has keys is read once in each keySyncInterval. One that is forbidden has none."""
        if not self._digests.get(secret):
            try:
                keys = parse_keys(await read_secret(writer, secret))[:MAX_DIGESTS]
            except ApiError as error:
                if not error.is_refusal:
                    raise
                keys = []
            salt = str(self.owner.uid)
            digests = await asyncio.to_thread(lambda: {key_digest(key, salt) for key in keys})
            self._digests[secret] = sorted(digests)
        return self._digests[secret]

    async def _refresh_mounts(self, pods: list[Manifest], config_hash: str) -> None:
        """A change to its pod makes the kubelet rewrite a mounted ConfigMap now, and not within a minute."""
        patch = {"metadata": {"annotations": {objects.CONFIG_ANNOTATION: config_hash}}}
        for pod in pods:
            if annotations_of(pod).get(objects.CONFIG_ANNOTATION) != config_hash:
                try:
                    await self._api.merge_patch(pod, patch)
                except ApiError as error:
                    if error.status != HTTPStatus.NOT_FOUND:
                        raise


async def _ensure(writer: ObjectWriter, wanted: Manifest) -> Manifest:
    live = await writer.ensure(wanted, Children({}))
    await writer.relabel(live)
    return live


def _with_conditions(status: GatewayStatus, fault: Fault | None, generation: int) -> GatewayStatus:
    degraded = Finding(False, Reason.HEALTHY, "It has no fault.")
    ready = Finding(False, Reason.STARTING, "None of its pods is ready yet.")
    if fault:
        degraded = Finding(True, fault.reason, fault.message)
    if status.ready_replicas:
        ready = Finding(True, Reason.SERVING, f"{status.ready_replicas} of its pods serve.")
    findings = {"Ready": ready, "Degraded": degraded}
    update = {
        "observed_generation": generation,
        "reason": (degraded if fault else ready).reason,
        "conditions": to_conditions(findings, status.conditions, generation, datetime.now(UTC)),
    }
    return status.model_copy(update=update)
