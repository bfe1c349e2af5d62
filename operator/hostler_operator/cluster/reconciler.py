# SPDX-License-Identifier: Apache-2.0
"""One pass over one deployment: observe, plan, apply, report."""

from datetime import UTC, datetime
from http import HTTPStatus

from hostler_api.defaults import Defaults
from hostler_api.deployment import KIND, InferenceDeployment
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.status import DeploymentStatus, FailedRevision
from hostler_operator.cluster.api import Api, ApiError
from hostler_operator.cluster.execution import Execution
from hostler_operator.cluster.reader import read_children
from hostler_operator.cluster.writer import Writer
from hostler_operator.manifests import parse
from hostler_operator.model_hub import resolve_commit
from hostler_operator.resources.metadata import Owner
from hostler_operator.resources.pod_settings import merge_settings
from hostler_operator.resources.revision import (
    controller_revision,
    make_revision,
    read_revision,
    revision_name,
)
from hostler_operator.rollout.observation import Children, observe
from hostler_operator.rollout.planner import make_plan
from hostler_operator.rollout.status import describe, with_error

# No watch tells of a time-out or of an event, so a deployment in motion is also looked at by the clock.
_UNSETTLED_SECONDS = 5
_SETTLED_SECONDS = 600
_PASSING_ERRORS = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


async def reconcile(api: Api, defaults: Defaults, namespace: str, name: str) -> float | None:
    """Returns the seconds until the next pass is due, or None once the deployment is gone."""
    document = await api.get(KIND, namespace, name)
    if document is None or "deletionTimestamp" in document["metadata"]:
        return None
    previous = DeploymentStatus.model_validate(document.get("status", {}))
    writer = Writer(api, Owner(name, namespace, document["metadata"]["uid"]), previous)
    run = _Pass(writer, defaults)
    try:
        await run.converge(parse(InferenceDeployment, document, "The spec"))
    except (HostlerError, ApiError) as error:
        if isinstance(error, ApiError) and error.status in _PASSING_ERRORS:
            raise
        run.note_error(error, document["metadata"]["generation"])
    await writer.set_status(run.status)
    return _SETTLED_SECONDS if run.is_settled else _UNSETTLED_SECONDS


class _Pass:
    def __init__(self, writer: Writer, defaults: Defaults) -> None:
        self._writer = writer
        self._defaults = defaults
        self._now = datetime.now(UTC)
        self._starts_candidate = False
        self.status = writer.status
        self.is_settled = False

    async def converge(self, deployment: InferenceDeployment) -> None:
        owner = self._writer.owner
        children = await read_children(self._writer.api, owner)
        target = revision_name(deployment)
        if target not in children["ControllerRevision"]:
            await self._store_revision(deployment, children)
        revisions = {name: read_revision(item) for name, item in children["ControllerRevision"].items()}
        seen = observe(deployment, revisions[target], children, self._now)
        plan = make_plan(seen)
        chart_image = str(merge_settings(self._defaults.pod, deployment.spec.pod).image)
        self.status = describe(owner, deployment, seen, plan, revisions[plan.wanted], chart_image, self._now)
        if (plan.current, plan.failed, plan.warm_slot) != (seen.current, seen.failed, seen.warm_slot):
            await self._writer.set_status(self.status)  # What it rests on is about to be deleted.
        self._starts_candidate = bool(plan.starts) and plan.current not in (None, plan.wanted)
        await Execution(self._writer, children, revisions).run(seen, plan)
        at_rest = not (plan.starts or plan.stops or seen.draining_slots)
        self.is_settled = at_rest and all(replica.serving for replica in plan.kept)

    def note_error(self, error: HostlerError | ApiError, generation: int) -> None:
        reason = error.reason if isinstance(error, HostlerError) else Reason.RECONCILE_FAILED
        message = " ".join(str(error).split())[:1000]
        if isinstance(error, ApiError) and error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
            reason = Reason.INVALID_CONFIG
            if self._starts_candidate:
                failed = FailedRevision(name=str(self.status.target_revision), reason=reason, message=message)
                self.status = self.status.model_copy(update={"failed_revision": failed})
        self.status = with_error(self.status, self._writer.status, reason, message, generation, self._now)

    async def _store_revision(self, deployment: InferenceDeployment, children: Children) -> None:
        owner, stored = self._writer.owner, children.objects["ControllerRevision"]
        name = revision_name(deployment)
        unlabelled = await self._writer.api.get("ControllerRevision", owner.namespace, name)
        if unlabelled is not None and owner.owns(unlabelled):
            stored[name] = await self._writer.api.merge(unlabelled, {"metadata": {"labels": owner.labels}})
            return
        commit = await resolve_commit(deployment.spec.model, self._defaults.mirror)
        revision = make_revision(deployment, self._defaults, commit)
        number = 1 + max((item["revision"] for item in stored.values()), default=0)
        stored[name] = await self._writer.ensure(controller_revision(owner, revision, number), children)
        await self._writer.record(Reason.REVISION_CREATED, f"Stored revision {name}, on {revision.image}.")
