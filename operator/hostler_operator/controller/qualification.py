# SPDX-License-Identifier: Apache-2.0
"""Runs the gates and the canary on a replica, by its leader's address, and stores what they find.

`rollout/qualification.py` says which replicas are measured, and judges their evidence.
"""

import asyncio
import base64
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hostler_api.durations import seconds
from hostler_api.errors import HostlerError
from hostler_api.qualification_settings import Ceilings, Floors, QualificationSettings
from hostler_api.reasons import Reason
from hostler_api.references import KeyReference
from hostler_api.spec.rollout import QualificationSpec
from hostler_operator.controller.access import key_for_gates
from hostler_operator.controller.writer import Writer
from hostler_operator.qualify.evidence import Evidence, Subject
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import CANARY_GATES, Suite
from hostler_operator.qualify.transport import Endpoint
from hostler_operator.qualify.verdict import judge
from hostler_operator.resources.evidence import (
    READ_LOG_LINES,
    EvidenceRecord,
    evidence_entries,
    evidence_name,
    read_evidence_record,
)
from hostler_operator.resources.metadata import QUARANTINE_ANNOTATION, SERVING_LABEL, Manifest, pod_url
from hostler_operator.resources.pod_template import ENGINE_CONTAINER, engine_container
from hostler_operator.resources.revision import Revision
from hostler_operator.rollout.children import Children
from hostler_operator.rollout.qualification import (
    QualificationState,
    qualification_by_gates,
    qualification_without_gates,
    qualification_without_suite,
    rejudge_by_bounds,
)
from hostler_operator.rollout.state import Observation
from hostler_operator.rollout.target import Target
from hostler_operator.semaphore import PrioritySemaphore, Released

_CANARY_TOLERANCE = 0.03  # It scores little text, again and again, in batches with users' requests.


@dataclass(frozen=True)
class Assessment:
    """The target's qualification, and what the gates need if they are to run."""

    state: QualificationState
    suite: Suite | None = None
    error: HostlerError | None = None
    """Why the suite or the user's baseline cannot be read."""

    @property
    def needs_gates(self) -> bool:
        return self.suite is not None or self.error is not None


class Qualifier:
    def __init__(self, writer: Writer, semaphore: PrioritySemaphore, released: Released) -> None:
        """`semaphore` bounds the runs of all deployments, and `released` frees the reconcile's permit."""
        self._writer = writer
        self.api = writer.api
        self._namespace = writer.owner.namespace
        self._semaphore = semaphore
        self._released = released

    async def assess(
        self,
        observed: Observation,
        target: Target,
        children: Children,
        settings: QualificationSettings,
        *,
        is_required: bool,
    ) -> Assessment:
        """Finds the target's state, and reads the suite only if some gate must run or be judged.

        `is_required` is the chart's defaults.require.qualification.
        """
        state = qualification_without_gates(
            observed,
            children,
            enabled=settings.enabled or is_required,
            promotion=target.promotion,
            is_rollback=target.is_rollback,
        )
        if state is not None:
            state = rejudge_by_bounds(state, observed, children, settings)
            if state.baseline is None:  # Otherwise a new bound names a gate that has not run.
                return Assessment(state)
        try:
            suite = await self._read_suite(settings)
            if state is not None:
                return Assessment(state, suite)
            baseline = None if observed.current else await self._read_baseline(settings)
        except HostlerError as error:  # The reconcile goes on, and looks after what serves.
            return Assessment(state or qualification_without_suite(observed), error=error)
        return Assessment(qualification_by_gates(observed, children, suite, baseline), suite)

    async def _read_suite(self, settings: QualificationSettings) -> Suite:
        suite = Suite(settings, await self._read(settings.cases, "qualification.cases"))
        if settings.cases is None:
            return suite
        async with self._released():  # Other deployments' cases may be validated ahead of ours.
            return await suite.validated()

    async def _read_baseline(self, settings: QualificationSettings) -> Evidence | None:
        content = await self._read(settings.baseline, "qualification.baseline")
        return None if content is None else Evidence.parse(content, "qualification.baseline")

    async def measure(
        self,
        revision: Revision,
        pods: list[Manifest],
        suite: Suite,
        *,
        is_candidate: bool,
        on_progress: Callable[[], None],
    ) -> None:
        """Runs the suite, going on from the last gate that was stored for the same replica."""
        replica = pods[0]["metadata"]["ownerReferences"][0]["uid"]

        async def save(evidence: Evidence) -> None:
            await self._writer.store_evidence(
                revision.name, evidence_entries(evidence, replica, voids_verdict=is_candidate)
            )
            on_progress()

        async with self._semaphore.acquired():
            record = await self._read_record(revision)
            # Evidence is passed around, and a pod's variables or a mirror's URL may hold secrets.
            spec = {field: value for field, value in revision.spec.items() if field != "pod"}
            spec["model"] = {field: value for field, value in spec["model"].items() if field != "mirror"}
            digest = engine_container(pods[0]["status"]["containerStatuses"]).get("imageID") or revision.image
            subject = Subject(revision=revision.name, spec=spec, image=digest, weights=revision.model_commit)
            may_resume = record.candidate == replica and not _has_reformed(pods, record)
            endpoint = await self._endpoint(revision, pods, audits_log=is_candidate)
            await qualify(
                endpoint, suite, subject=subject, resume=record.evidence if may_resume else None, save=save
            )

    async def run_canary(
        self, revision: Revision, pods: list[Manifest], settings: QualificationSettings
    ) -> str | None:
        """What has gone wrong, if two runs in a row say that something has."""
        async with self._semaphore.acquired():
            suite = Suite(QualificationSettings(request_timeout=settings.request_timeout))
            own = (await self._read_record(revision)).baseline_for(suite)
            # A replica is held to what its revision once did, which a promoted one may have done badly.
            failed_before = {gate.name for gate in own.gates if gate.status == "failed"} if own else set()
            gates = [gate for gate in CANARY_GATES if gate not in failed_before]
            unbounded = {"floors": Floors(), "ceilings": Ceilings()} if own else {}
            bits = max(_CANARY_TOLERANCE, settings.tolerances.bits_per_byte)
            tolerances = settings.tolerances.model_copy(update={"bits_per_byte": bits})
            relaxed = settings.model_copy(update={"tolerances": tolerances, **unbounded})
            endpoint = await self._endpoint(revision, pods, audits_log=False)
            for _ in range(2):
                verdict = judge(
                    await qualify(endpoint, suite, gates=gates), own, relaxed, default_bounds=False
                )
                if not verdict.failures.keys() & set(gates):
                    return None
            return verdict.message

    async def _read_record(self, revision: Revision) -> EvidenceRecord:
        return read_evidence_record(
            await self.api.get("ConfigMap", self._namespace, evidence_name(revision.name))
        )

    async def _endpoint(self, revision: Revision, pods: list[Manifest], audits_log: bool) -> Endpoint:
        async def read_log() -> str:
            query = {"container": ENGINE_CONTAINER, "tailLines": str(READ_LOG_LINES)}
            if len(pods) > 1:  # What the others said when a pod went is no fault of the revision.
                query["sinceTime"] = _last_joined(pods)
            return "\n".join([await self.api.read_log(pod, **query) for pod in pods])

        names = revision.engine_config["model"]["names"]
        return Endpoint(
            pod_url(pods[0]),
            names,
            await key_for_gates(self._writer, pods[0]),
            read_log if audits_log else None,
            token=self._writer.owner.token,
        )

    async def _read(self, reference: KeyReference | None, field: str) -> bytes | str | None:
        if reference is None:
            return None
        found = await self.api.get("ConfigMap", self._namespace, reference.name) or {}
        if reference.key in found.get("binaryData", {}):
            return base64.b64decode(found["binaryData"][reference.key])
        if reference.key in found.get("data", {}):
            return str(found["data"][reference.key])
        message = f"{field}: there is no ConfigMap {reference.name} with the key {reference.key!r}."
        raise HostlerError(Reason.INVALID_CONFIG, message)


def _last_joined(pods: list[Manifest]) -> str:
    """When the youngest of these ready pods began to run."""
    engines = (engine_container(pod["status"]["containerStatuses"]) for pod in pods)
    return str(max(engine["state"]["running"]["startedAt"] for engine in engines))


def _has_reformed(pods: list[Manifest], record: EvidenceRecord) -> bool:
    """The engines that outlived a pod have counted its loss, which the audit would hold against them."""
    return len(pods) > 1 and record.evidence is not None and record.evidence.started < _last_joined(pods)


class Canary:
    """The periodic check of one replica. Its outcome is an annotation, which the next reconcile reads."""

    def __init__(
        self,
        qualifier: Qualifier,
        revision: Revision,
        stateful_set: Manifest,
        pods: list[Manifest],
        settings: QualificationSpec,
    ) -> None:
        assert settings.canary is not None
        self._api = qualifier.api
        self._check = partial(qualifier.run_canary, revision, pods, settings)
        self._stateful_set = stateful_set
        self._pods = pods
        self._interval = seconds(settings.canary.interval)

    async def await_failure(self) -> None:
        """Once a check fails, takes the replica out of the Service and gives it new pods."""
        failure = None
        while failure is None:
            await asyncio.sleep(self._interval)
            failure = await self._check()
        # The first write enqueues the reconcile that cancels this task.
        await asyncio.shield(self._quarantine(failure))

    async def await_recovery(self) -> None:
        while await self._check() is not None:
            await asyncio.sleep(self._interval)
        await self._api.merge_patch(self._stateful_set, self._annotated(None))

    async def _quarantine(self, failure: str) -> None:
        unlabelled = {"spec": {"template": {"metadata": {"labels": {SERVING_LABEL: None}}}}}
        message = f"{failure} It stays out of the Service until it passes."
        await self._api.merge_patch(self._stateful_set, self._annotated(message) | unlabelled)
        for pod in self._pods:
            await self._api.delete(pod)

    def _annotated(self, message: str | None) -> Manifest:
        uid = self._stateful_set["metadata"]["uid"]
        return {"metadata": {"uid": uid, "annotations": {QUARANTINE_ANNOTATION: message}}}
