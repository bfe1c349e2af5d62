# SPDX-License-Identifier: Apache-2.0
"""One reconcile of one deployment: observe, decide, apply, and write the status.

This file only reads and writes, in the right order. Every choice is made by a pure function in `rollout/`.
"""

import contextlib
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

import httpx

from hostler_api.defaults import Defaults
from hostler_api.deployment import InferenceDeployment
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.status import NameConflict, SleepStatus
from hostler_operator.backends import conflict_fault, conflicts_by_deployment, served_names
from hostler_operator.controller.access import AccessEnforcer
from hostler_operator.controller.apply import PlanApplier, relabel_children
from hostler_operator.controller.children import adopt_orphans, read_children
from hostler_operator.controller.fallback_wake import plan_fallback_wake
from hostler_operator.controller.model_cache import ModelCacheReconciler
from hostler_operator.controller.qualification import Assessment, Qualifier
from hostler_operator.controller.replacement import ReplacementReconciler
from hostler_operator.controller.revisions import read_revisions, restore_revisions, store_target
from hostler_operator.controller.routing import RoutingReconciler
from hostler_operator.controller.tasks import DeploymentRuntime
from hostler_operator.controller.writer import Writer
from hostler_operator.health.diagnosis import Fault, error_message, has_just_crashed
from hostler_operator.health.downloads import DownloadStatus
from hostler_operator.kube.client import ApiError
from hostler_operator.manifests import parse
from hostler_operator.policy import access_of
from hostler_operator.resources.evidence import READ_LOG_LINES, log_entries, verdict_entries
from hostler_operator.resources.metadata import Manifest
from hostler_operator.resources.pod_template import ENGINE_CONTAINER
from hostler_operator.resources.revision import Revision, make_revision
from hostler_operator.resources.routing import routers
from hostler_operator.rollout.children import Children
from hostler_operator.rollout.model_cache import plan_preparation
from hostler_operator.rollout.observation import may_have_replacement_pods, observe, with_recovered_status
from hostler_operator.rollout.planner import Decision, decide
from hostler_operator.rollout.qualification import Interruption, verdict_to_store
from hostler_operator.rollout.retention import pod_with_log_to_keep
from hostler_operator.rollout.rollback import rollback_after_invalid_write
from hostler_operator.rollout.state import Observation
from hostler_operator.rollout.status import build_status, with_access_faults, with_error
from hostler_operator.rollout.target import Target, allowed_pod_settings, resolve_target
from hostler_operator.sleep.observation import under_sleep, with_target_held_back
from hostler_operator.sleep.status import event_of, with_sleep, with_wake_prospects

_PAUSED = Fault(Reason.PAUSED, "spec.paused keeps it asleep.")


@dataclass(frozen=True)
class _Snapshot:
    """All that a reconcile has read before it decides, and the helpers that hold some of it."""

    deployment: InferenceDeployment
    children: Children
    revisions: dict[str, Revision]
    """The stored revisions, by name."""
    target: Target
    target_revision: Revision
    """The target's record, even if it may not be stored."""
    observed: Observation
    assessment: Assessment
    interruption: Interruption | None
    access: AccessEnforcer
    routing: RoutingReconciler
    replacement: ReplacementReconciler
    gateways: list[str]
    """The namespace's InferenceGateways."""
    name_conflicts: list[NameConflict]
    sleep: SleepStatus | None = None


class Reconcile:
    def __init__(
        self,
        writer: Writer,
        defaults: Defaults,
        runtime: DeploymentRuntime,
        qualifier: Qualifier,
        http: httpx.AsyncClient,
    ) -> None:
        self._writer = writer
        self._defaults = defaults
        self._runtime = runtime
        self._qualifier = qualifier
        self._http = http
        self._now = datetime.now(UTC)
        # What the reconcile has reached so far. `run` needs these even after an error.
        self._status = writer.status
        self._access: AccessEnforcer | None = None
        self._children: Children | None = None
        self._decision: Decision | None = None
        self._has_applied = False
        self._wake_hindrance: Fault | None = None

    @property
    def copies_keys(self) -> bool:
        """Whether a pod learns of a change to its Secret only through a reconcile."""
        return self._access is not None and self._access.uses_digests

    async def run(self, document: Manifest) -> bool:
        """Returns whether the deployment has settled. Raises only errors that a prompt retry may cure."""
        try:
            snapshot, decision = await self._observe_and_decide(document)
            is_settled = await self._apply(snapshot, decision)
        except (HostlerError, ApiError) as error:
            if isinstance(error, ApiError) and error.is_cured_by_retry:
                raise
            await self._handle_error(error, document)
            is_settled = False
        if self._access and (self._decision is None or self._decision.observed.paused):
            await self._access.restart_unsupported()
        await self._store_status()
        return is_settled

    async def _store_status(self) -> None:
        """Other deployments may rely on a change of its sleep only once that is stored."""
        before = self._writer.status.sleep
        await self._writer.set_status(with_wake_prospects(self._status, self._wake_hindrance))
        self._runtime.sleeper.on_stored(self._status.sleep)
        if event := event_of(before, self._status.sleep):
            await self._writer.record_event(*event)

    async def _observe_and_decide(self, document: Manifest) -> tuple[_Snapshot, Decision]:
        """A stop cannot be undone, so a plan that has one is made again if any list came from a cache."""
        cache = self._runtime.list_cache
        while True:
            cached_reads = cache.cached_reads
            snapshot = await self._under_sleep(await self._observe(document))
            decision = self._decision = await self._decide(snapshot)
            if not decision.plan.stops or cache.cached_reads == cached_reads:
                return snapshot, decision
            cache.clear()

    async def _observe(self, document: Manifest) -> _Snapshot:
        """Reads the cluster, and makes the writes that need no plan: access, revisions and the download."""
        writer = self._writer
        monitor = self._runtime.monitor
        children, has_adopted = await self._read_children(document)
        # Access comes before the spec is parsed, so that an invalid field cannot keep a deployment open.
        access, routing = await self._enforce_access(document["spec"], children, has_adopted)
        self._children = children

        deployment = parse(InferenceDeployment, document, "The spec")
        spec = deployment.spec
        if not spec.paused:
            await restore_revisions(writer, children)
        deployment = with_recovered_status(deployment, children)
        revisions = read_revisions(children)
        target = resolve_target(deployment, revisions, self._defaults, writer.owner.namespace)
        if not (spec.paused or target.policy_refusal):
            revisions[target.name] = await store_target(
                writer, target, spec.pod, self._defaults, children, self._runtime.released
            )
        target_revision = revisions.get(target.name) or make_revision(target.remedied, self._defaults)

        desired = monitor.autoscaler.desired(deployment)
        download = DownloadStatus()
        if not spec.paused:
            preparation = plan_preparation(target, revisions, children, deployment.status, desired)
            cache = ModelCacheReconciler(
                writer, children, spec, self._defaults, self._runtime.released, self._now
            )
            download = await cache.reconcile(preparation, keys_fault=access.secret_fault)
        replacement = ReplacementReconciler(writer, children, revisions, self._defaults.reserve_nodes)
        if may_have_replacement_pods(deployment.status, target, children):
            await replacement.read_pods()

        observed = observe(
            deployment,
            target,
            target_revision,
            children,
            desired=desired,
            symptoms=monitor.symptoms,
            download=download,
            replacement_pods=replacement.found,
            now=self._now,
        )
        assessment = await self._qualifier.assess(
            observed, target, children, spec.qualification, is_required=self._defaults.require.qualification
        )
        if assessment.error and deployment.status.sleep:
            observed = with_target_held_back(observed, assessment.error)
        gateways = await self._runtime.sleeper.namespace.gateways(writer.api)
        conflicts = (conflict for status in gateways.values() for conflict in status.name_conflicts)
        return _Snapshot(
            deployment=deployment,
            children=children,
            revisions=revisions,
            target=target,
            target_revision=target_revision,
            observed=observed,
            assessment=assessment,
            interruption=self._runtime.gate_interruption if assessment.needs_gates else None,
            access=access,
            routing=routing,
            replacement=replacement,
            gateways=list(gateways),
            name_conflicts=conflicts_by_deployment(conflicts).get(writer.owner.name, []),
        )

    async def _under_sleep(self, snapshot: _Snapshot) -> _Snapshot:
        """Decides whether the deployment sleeps. To the planner, that is only the number of replicas."""
        sleep = await self._runtime.sleeper.decide(
            self._writer,
            snapshot.deployment.spec,
            snapshot.observed,
            snapshot.children,
            snapshot.revisions,
            gateways=snapshot.gateways,
            constraints=self._planner(snapshot)().plan.constraints,
        )
        if sleep is None:
            return snapshot
        return replace(snapshot, sleep=sleep, observed=under_sleep(snapshot.observed, sleep))

    async def _read_children(self, document: Manifest) -> tuple[Children, bool]:
        """Returns the children, and whether any of them was adopted just now."""
        writer = self._writer
        children = await read_children(writer.api, writer.owner, self._runtime.list_cache)
        writer.exporter.observe(writer.owner, children)
        if document["spec"].get("paused") or not await adopt_orphans(writer, children):
            return children, False
        return await read_children(writer.api, writer.owner, self._runtime.list_cache), True

    async def _enforce_access(
        self, spec: Manifest, children: Children, has_adopted: bool
    ) -> tuple[AccessEnforcer, RoutingReconciler]:
        """Pods close before a route leads to them, and a route goes before they open."""
        writer = self._writer
        access = access_of(spec, self._defaults, writer.owner.namespace, children.granted_secrets)
        access = replace(access, token=writer.owner.token)
        writer.owner = replace(writer.owner, access=access)
        enforcer = self._access = AccessEnforcer(writer, access, children, self._http, self._runtime.released)
        routing = RoutingReconciler(writer, children, writer.status.routing)
        if enforcer.has_changed:
            self._runtime.cancel_tasks()  # A gate that is under way holds the old key.
        if not access.is_open:
            await enforcer.enforce()
        await routing.reconcile_route(access, may_be_unrecorded=enforcer.has_changed or has_adopted)
        self._status = self._status.model_copy(update={"routing": routing.status})
        if access.is_open:
            await enforcer.enforce()
        return enforcer, routing

    def _planner(self, snapshot: _Snapshot) -> "partial[Decision]":
        return partial(
            decide,
            snapshot.deployment.spec,
            snapshot.target,
            snapshot.target_revision,
            snapshot.observed,
            snapshot.assessment.state,
            interruption=snapshot.interruption,
            vitals=self._runtime.monitor.vitals,
            passed_pauses=snapshot.deployment.status.passed_pauses,
            traffic=self._runtime.traffic_comparison,
        )

    async def _decide(self, snapshot: _Snapshot) -> Decision:
        """Plans, and creates the plan's preflight and reservation pods, whose refusal changes the plan."""
        decide_given = self._planner(snapshot)
        decision = decide_given(replacement_refusal=None)
        if refusal := await snapshot.replacement.create_pods(snapshot.observed, decision.plan):
            decision = decide_given(replacement_refusal=refusal)
            await snapshot.replacement.create_pods(snapshot.observed, replace(decision.plan, preflights=[]))
        return decision

    async def _apply(self, snapshot: _Snapshot, decision: Decision) -> bool:
        """Carries the decision out, and returns whether the deployment has settled."""
        writer = self._writer
        spec = snapshot.deployment.spec
        children = snapshot.children
        self._runtime.sync_tasks(
            self._qualifier,
            decision,
            children,
            snapshot.revisions,
            settings=spec.qualification,
            assessment=snapshot.assessment,
        )
        self._status = build_status(
            writer.owner,
            snapshot.deployment,
            decision,
            children,
            revisions=snapshot.revisions,
            target_revision=snapshot.target_revision,
            defaults=self._defaults,
            vitals=self._runtime.monitor.vitals,
            load=self._runtime.loads.slowest(),
            interruption=snapshot.interruption,
            now=self._now,
        )
        self._status = with_sleep(self._status, writer.status, snapshot.sleep, self._now)
        if spec.paused:
            self._wake_hindrance = _PAUSED
            self._report_access(snapshot, decision)
            return snapshot.access.is_settled

        await self._reconcile_services(snapshot, decision)
        self._report_access(snapshot, decision)
        await self._tell_of_conflicts(snapshot.name_conflicts)
        if snapshot.sleep != writer.status.sleep:  # Or the next operator would undo what follows.
            await self._store_status()
        elif spec.autoscaling:
            await self._store_scaling(decision.observed.desired)
        await self._store_conclusions(decision, children)
        await PlanApplier(writer, children, snapshot.revisions).apply(decision.observed, decision.plan)
        await snapshot.replacement.finish(decision.observed, decision.plan)
        await relabel_children(writer, children)
        self._has_applied = True
        if snapshot.assessment.error and not decision.plan.failed:
            raise snapshot.assessment.error
        parts = (decision, snapshot.replacement, snapshot.access, snapshot.routing)
        if snapshot.sleep and snapshot.sleep.state not in ("Awake", "Asleep"):
            await self._runtime.sleeper.hasten_refused_pods(writer, children)
            return False
        return all(part.is_settled for part in parts)

    async def _reconcile_services(self, snapshot: _Snapshot, decision: Decision) -> None:
        spec = snapshot.deployment.spec
        wanted_routers = None
        if spec.routing.policy == "Prefix":
            wanted = snapshot.revisions.get(decision.plan.wanted)
            pod = allowed_pod_settings(spec, decision.target, wanted, self._defaults)
            wanted_routers = routers(
                self._writer.owner, spec.routing, pod, self._defaults, decision.observed.desired
            )
        model_names = None
        if snapshot.gateways:
            serving = filter(None, (decision.plan.current, decision.plan.wanted))
            specs = (snapshot.revisions.get(name, snapshot.target_revision).spec for name in serving)
            model_names = served_names(self._writer.owner.name, specs)
        await snapshot.routing.reconcile_services(
            wanted_routers, has_served=decision.observed.current is not None, model_names=model_names
        )

    async def _tell_of_conflicts(self, conflicts: list[NameConflict]) -> None:
        """The deployment that keeps a name has no fault, and so gets only an event."""
        routing = self._writer.status.routing
        known = (routing and routing.name_conflicts) or []
        kept = [item for item in conflicts if item.kept_by == self._writer.owner.name and item not in known]
        if fault := conflict_fault(kept):
            await self._writer.record_event(fault.reason, fault.message, warning=True)

    async def _store_scaling(self, desired: int) -> None:
        """The autoscaler's choice is stored before it is acted on, or the next operator would undo it."""
        before = self._writer.status.desired_replicas
        if before not in (None, desired):
            await self._store_status()
            why = self._runtime.monitor.autoscaler.load or "the bounds of autoscaling changed"
            await self._writer.record_event(Reason.AUTOSCALED, f"From {before} to {desired} replicas: {why}.")

    async def _store_conclusions(self, decision: Decision, children: Children) -> None:
        """Stores the verdict, the log and the status, before the actions delete what they rest on."""
        observed = decision.observed
        verdict = verdict_to_store(decision.qualification, children, observed.target)
        if verdict is not None:
            await self._writer.store_evidence(observed.target, verdict_entries(verdict))
        if pod := pod_with_log_to_keep(
            observed, decision.plan, children, has_new_verdict=verdict is not None
        ):
            await self._store_log(observed.target, pod)
        if decision.changes_stored_state:
            await self._store_status()
        if remedy := decision.next_remedy:
            message = f"Trying {remedy.field}={remedy.value} as a new revision, because of {remedy.reason}."
            await self._writer.record_event(Reason.REMEDY_CHOSEN, message)

    async def _store_log(self, revision: str, pod: Manifest) -> None:
        # After a crash the cause is in the log of the container before this one.
        previous = "true" if has_just_crashed(pod) else "false"
        with contextlib.suppress(ApiError):  # A container that never ran has no log.
            async with self._runtime.released():  # The node may not answer.
                log = await self._writer.api.read_log(
                    pod, container=ENGINE_CONTAINER, tailLines=str(READ_LOG_LINES), previous=previous
                )
            await self._writer.store_evidence(revision, log_entries(log))

    def _report_access(self, snapshot: _Snapshot, decision: Decision) -> None:
        snapshot.routing.note_conflicts(snapshot.name_conflicts)
        refused = [item for item in snapshot.name_conflicts if item.kept_by != self._writer.owner.name]
        self._status = with_access_faults(
            self._status.model_copy(update={"routing": snapshot.routing.status}),
            self._writer.status,
            decision.plan,
            access_fault=snapshot.access.fault,
            routing_fault=snapshot.routing.fault or conflict_fault(refused),
            now=self._now,
        )

    async def _handle_error(self, error: HostlerError | ApiError, document: Manifest) -> None:
        message = error_message(error, max_length=1000)
        if isinstance(error, HostlerError):
            fault = Fault(error.reason, message)
        elif error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            fault = Fault(Reason.RECONCILE_FAILED, message)
        else:
            fault = Fault(Reason.INVALID_CONFIG, message)
            decision = self._decision
            if decision and (failed := rollback_after_invalid_write(decision.observed, decision.plan, fault)):
                self._status = self._status.model_copy(update={"failed_revision": failed})
        is_lasting = not (isinstance(error, ApiError) and error.is_transient)
        if self._decision is None:
            if is_lasting and await self._wake_without_spec(document, fault):
                return
            self._runtime.sleeper.withdraw()  # It cannot start a replica, so it holds no place in line.
        if is_lasting and not (self._has_applied and self._status.current_revision):
            self._wake_hindrance = fault
        self._report_error(fault, document)

    def _report_error(self, fault: Fault, document: Manifest) -> None:
        generation = document["metadata"]["generation"]
        self._status = with_error(self._status, self._writer.status, fault, generation, self._now)

    async def _wake_without_spec(self, document: Manifest, fault: Fault) -> bool:
        """Returns whether the current revision could stand in for the spec of a deployment that sleeps."""
        writer = self._writer
        sleeper = self._runtime.sleeper
        if self._children is None:
            return False
        try:
            wake = await plan_fallback_wake(
                writer, document, self._children, sleeper, self._defaults, self._now
            )
            if wake is None:
                return False
            self._status = wake.status.model_copy(update={"routing": self._status.routing})
            self._report_error(fault, document)
            self._status = with_sleep(self._status, writer.status, wake.status.sleep, self._now)
            if wake.status.sleep != writer.status.sleep:
                await self._store_status()
            await wake.applier.apply(wake.decision.observed, wake.decision.plan)
            await sleeper.hasten_refused_pods(writer, self._children)
        except (HostlerError, ApiError) as error:
            if isinstance(error, ApiError) and (error.is_cured_by_retry or error.is_transient):
                raise
            return False
        return True
