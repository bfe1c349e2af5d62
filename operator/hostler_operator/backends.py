# SPDX-License-Identifier: Apache-2.0
"""From a namespace's deployments to a gateway's backends: which has each model name, and what can wake.

A spec is read unparsed, so that a fault in one deployment harms no other.
"""

from collections.abc import Iterable, Mapping, Sequence

from hostler_api.gateway_config import Backend
from hostler_api.reasons import Reason
from hostler_api.status import NameConflict, RoutingStatus
from hostler_operator.health.diagnosis import Fault
from hostler_operator.policy import Access
from hostler_operator.resources.metadata import PORT, Manifest, Owner, name_of
from hostler_operator.resources.routing import back_services

_MAX_NAMED = 3


def served_names(deployment: str, specs: Iterable[Manifest]) -> list[str]:
    """The model names of those revisions' specs, each once."""
    return list(dict.fromkeys(name for spec in specs for name in spec["model"].get("names") or [deployment]))


def routing_of(deployment: Manifest) -> RoutingStatus:
    return RoutingStatus.model_validate(deployment.get("status", {}).get("routing", {}))


def assign_names(
    deployments: Iterable[Manifest], before: Iterable[Backend]
) -> tuple[dict[str, list[str]], list[NameConflict]]:
    """Returns the names that each deployment gets. One that had a name `before` keeps it, else the oldest."""
    holders = {name: backend.deployment for backend in before for name in backend.names}
    claimants: dict[str, list[str]] = {}
    for item in sorted(deployments, key=lambda item: (item["metadata"]["creationTimestamp"], name_of(item))):
        for name in routing_of(item).model_names or served_names(name_of(item), [item["spec"]]):
            claimants.setdefault(name, []).append(name_of(item))
    assigned: dict[str, list[str]] = {}
    conflicts = []
    for name, claiming in sorted(claimants.items()):
        keeper = holders[name] if holders.get(name) in claiming else claiming[0]
        assigned.setdefault(keeper, []).append(name)
        if refused := [other for other in claiming if other != keeper]:
            conflicts.append(NameConflict(name=name, kept_by=keeper, refused=refused))
    return assigned, conflicts


def backend_of(
    deployment: Manifest, names: list[str], access: Access, key_digests: list[str]
) -> Backend | None:
    """Returns None until the deployment has its Services. Those of the same names might be someone else's."""
    routing = routing_of(deployment)
    if routing.model_names is None:
        return None
    owner = Owner(name_of(deployment), deployment["metadata"]["namespace"], deployment["metadata"]["uid"])
    headless, direct = (f"{name_of(item)}.{owner.namespace}.svc:{PORT}" for item in back_services(owner))
    return Backend(
        deployment=owner.name,
        names=names,
        service=direct,
        replicas=headless,
        token=owner.token,
        key_digests=None if access.is_open else key_digests,
        share_prefix_cache=access.shares_cache,
        max_model_len=deployment["spec"].get("engine", {}).get("maxModelLen"),
        may_sleep="sleep" in deployment["status"],
        cannot_wake=routing.cannot_wake,
        obstacle=routing.wake_obstacle,
    )


def conflicts_by_deployment(conflicts: Iterable[NameConflict]) -> Mapping[str, list[NameConflict]]:
    found: dict[str, list[NameConflict]] = {}
    for conflict in conflicts:
        for deployment in (conflict.kept_by, *conflict.refused):
            if conflict not in found.setdefault(deployment, []):
                found[deployment].append(conflict)
    return found


def conflict_fault(conflicts: Sequence[NameConflict]) -> Fault | None:
    told = [
        f"The model name {item.name!r} stays with {item.kept_by}, which had it first, "
        f"and is refused to {', '.join(item.refused[:_MAX_NAMED])}."
        for item in conflicts[:_MAX_NAMED]
    ]
    remedy = "Change model.names, or delete one of them."
    return Fault(Reason.NAME_CONFLICT, " ".join([*told, remedy])) if told else None
