# SPDX-License-Identifier: Apache-2.0
"""Keeps what stands between clients and replicas. A fault in the routing never holds a rollout up."""

from dataclasses import dataclass
from http import HTTPStatus

from hostler_api.deployment import GROUP
from hostler_api.errors import HostlerError
from hostler_api.spec.pod import PodSettings
from hostler_api.spec.routing import GatewayReference, Routing
from hostler_api.status import RoutingStatus
from hostler_operator.cluster.api import ApiError
from hostler_operator.cluster.writer import Writer
from hostler_operator.resources.comparison import short_hash
from hostler_operator.resources.metadata import Manifest, name_of
from hostler_operator.resources.routing import ROUTER_LABEL, back_services, front_service, http_route, routers
from hostler_operator.rollout.children import Children

_PENDING, _ACCEPTED = "Pending", "Accepted"
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


@dataclass(frozen=True)
class Front:
    status: RoutingStatus | None = None
    fault: str | None = None
    is_at_rest: bool = True
    """No watch tells of a router's pod, or of an HTTPRoute, whose CRD may be absent."""


class Frontage:
    def __init__(self, writer: Writer, children: Children) -> None:
        self._writer, self._api, self._owner = writer, writer.api, writer.owner
        self._children = children
        self._fault: str | None = None
        self._is_draining = False

    async def keep(
        self, routing: Routing, pod: PodSettings, image: str, *, was_settled: bool, may_route: bool
    ) -> Front:
        """Unless it `may_route` as the spec asks, the HTTPRoute that there is goes on serving."""
        before = self._writer.status.routing or RoutingStatus()
        ready = await self._routers(pod, image) if routing.policy == "Prefix" else None
        is_repair = was_settled and bool(ready) == bool(before.ready_routers)
        await self._writer.ensure(front_service(self._owner, bool(ready)), self._children, is_repair)
        if ready is None:  # The routers still drain, and need their Services until they have.
            for item in self._children["Deployment"].values():
                await self._api.delete(item)
            await self._retire_services()
        gateway = before.gateway
        if may_route:
            gateway = await self._route(routing.gateway) if routing.gateway else None
        if gateway is None and before.gateway is not None:
            route = await self._api.get("HTTPRoute", self._owner.namespace, self._owner.name)
            if route is not None and self._owner.owns(route):
                await self._api.delete(route)
        status = RoutingStatus(ready_routers=ready, gateway=gateway)
        is_at_rest = not (self._fault or self._is_draining or gateway == _PENDING)
        return Front(status if status != RoutingStatus() else None, self._fault, is_at_rest)

    async def _routers(self, pod: PodSettings, image: str) -> int:
        live = None
        for wanted in (*back_services(self._owner), routers(self._owner, pod, image)):
            if (live := await self._ensure(wanted)) is None:
                return 0
        status = (live or {}).get("status", {})
        for item in status.get("conditions", []):
            if (item["type"], item["status"]) in (("ReplicaFailure", "True"), ("Progressing", "False")):
                self._fault = f"The routers do not start: {item.get('message', '')[:500]}"
        return int(status.get("readyReplicas", 0))

    async def _retire_services(self) -> None:
        unwanted = [
            name for name in map(name_of, back_services(self._owner)) if name in self._children["Service"]
        ]
        selector = f"{ROUTER_LABEL}={self._owner.name}"
        self._is_draining = bool(
            unwanted and await self._api.find("Pod", self._owner.namespace, labelSelector=selector)
        )
        for name in [] if self._is_draining else unwanted:
            await self._api.delete(self._children["Service"][name])

    async def _route(self, gateway: GatewayReference) -> str:
        try:
            live = await self._ensure(http_route(self._owner, gateway))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            live, self._fault = (
                None,
                "The cluster has no HTTPRoute. Install the Gateway API, or drop routing.gateway.",
            )
        if live is None:
            return _PENDING
        conditions = [
            item
            for parent in live.get("status", {}).get("parents", [])
            for item in parent.get("conditions", [])
            if parent["parentRef"]["name"] == gateway.name
            and item["type"] in (_ACCEPTED, "ResolvedRefs")
            and item.get("observedGeneration") in (None, live["metadata"]["generation"])
        ]
        if refusal := next((item for item in conditions if item["status"] == "False"), None):
            self._fault = (
                f"The Gateway {gateway.name} refuses the HTTPRoute: {refusal.get('message', '')[:500]}"
            )
            return str(refusal["reason"])
        is_accepted = any((item["type"], item["status"]) == (_ACCEPTED, "True") for item in conditions)
        return _ACCEPTED if is_accepted else _PENDING

    async def _ensure(self, wanted: Manifest) -> Manifest | None:
        try:
            return await self._writer.ensure(_stamped(wanted), self._children)
        except (HostlerError, ApiError) as error:
            if isinstance(error, ApiError) and error.status not in _REFUSALS:
                raise
            self._fault = str(error)[:900]
            return None


def _stamped(wanted: Manifest) -> Manifest:
    """What is dropped from a spec, such as a hostname, shows as no difference, but it changes the hash."""
    return wanted | {
        "metadata": wanted["metadata"] | {"annotations": {f"{GROUP}/spec": short_hash(wanted["spec"])}}
    }
