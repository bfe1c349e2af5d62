# SPDX-License-Identifier: Apache-2.0
"""`hostler operator`. kopf watches, and every event wakes the same level-based pass.

Only `on.event` handlers are used: the others would add finalizers and annotations to users' objects.
"""

import asyncio
import logging
from http import HTTPStatus
from typing import Any

import kopf

from hostler_api import deployment
from hostler_api.defaults import Defaults
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.cluster.api import CHILD_KINDS, Api, ApiError
from hostler_operator.cluster.connection import connect
from hostler_operator.cluster.reconciler import Reconciler
from hostler_operator.cluster.work_queue import WorkQueue
from hostler_operator.health.exporter import Exporter
from hostler_operator.resources.metadata import DEPLOYMENT_LABEL

_WATCH_SECONDS = 300  # A watch can go silent without closing, so each one is renewed.
_log = logging.getLogger(__name__)


def run(
    namespaces: list[str],
    defaults: Defaults,
    health_port: int | None,
    metrics_port: int | None,
    log_level: str,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("hostler_operator").setLevel(log_level)
    exporter = Exporter()
    if metrics_port is not None:
        exporter.serve(metrics_port)
    asyncio.run(_operate(namespaces, defaults, health_port, exporter))


async def _operate(
    namespaces: list[str], defaults: Defaults, health_port: int | None, exporter: Exporter
) -> None:
    async with connect() as api, Reconciler(api, defaults, exporter) as reconciler:
        await _check_access(api, namespaces)
        _log.info("Watching %s", ", ".join(namespaces) or "every namespace")
        await kopf.operator(
            registry=_handlers(reconciler.queue),
            settings=_settings(),
            standalone=True,
            clusterwide=not namespaces,
            namespaces=namespaces,
            liveness_endpoint=f"http://0.0.0.0:{health_port}/healthz" if health_port else None,
        )


async def _check_access(api: Api, namespaces: list[str]) -> None:
    """kopf would wait in silence for a resource that it cannot see."""
    scopes: list[str | None] = [*namespaces] or [None]
    try:
        for namespace in scopes:
            await api.find(deployment.KIND, namespace, limit="1")
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        message = "The CRD is not installed. Install the chart, or apply crds/inferencedeployments.yaml."
        raise HostlerError(Reason.INVALID_CONFIG, message) from None


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It needs rights over the whole cluster.
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 30
    for resource in CHILD_KINDS.values():
        settings.watching.label_selectors[resource] = DEPLOYMENT_LABEL
    return settings


def _handlers(queue: WorkQueue) -> kopf.OperatorRegistry:
    async def on_deployment(namespace: str | None, name: str | None, **_: Any) -> None:
        queue.wake(str(namespace), str(name))

    async def on_child(namespace: str | None, labels: kopf.Labels, **_: Any) -> None:
        if name := labels.get(DEPLOYMENT_LABEL):
            queue.wake(str(namespace), name)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.event(deployment.API_VERSION, deployment.PLURAL, registry=registry)(on_deployment)
    for api_version, plural in CHILD_KINDS.values():
        kopf.on.event(api_version, plural, id=plural, registry=registry)(on_child)
    return registry
