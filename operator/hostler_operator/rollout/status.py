# SPDX-License-Identifier: Apache-2.0
"""What a deployment's status says, given a plan."""

from datetime import datetime
from typing import NamedTuple

from hostler_api.deployment import InferenceDeployment
from hostler_api.reasons import Reason
from hostler_api.status import Condition, DeploymentStatus
from hostler_operator.resources.metadata import RESTART_ANNOTATION, Owner
from hostler_operator.resources.replica import replica_name
from hostler_operator.resources.revision import Revision
from hostler_operator.resources.service import service_url
from hostler_operator.rollout.state import Observation, Plan


class Finding(NamedTuple):
    holds: bool
    reason: str
    message: str


def describe(
    owner: Owner,
    deployment: InferenceDeployment,
    seen: Observation,
    plan: Plan,
    wanted: Revision,
    chart_image: str,
    now: datetime,
) -> DeploymentStatus:
    serving = [replica for replica in plan.kept if replica.serving]
    degraded = _degraded(plan)
    progressing = _progressing(seen, plan)
    ready = _ready(len(serving), seen.desired, degraded)
    pressing = next((finding for finding in (degraded, progressing) if finding.holds), ready)
    findings = {"Ready": ready, "Progressing": progressing, "Degraded": degraded}
    generation = deployment.metadata.generation
    return DeploymentStatus(
        observed_generation=generation,
        reason=pressing.reason,
        url=service_url(owner),
        replicas=len(plan.kept),
        ready_replicas=len(serving),
        updated_replicas=sum(replica.revision == seen.target for replica in serving),
        selector=owner.selector_text,
        target_revision=seen.target,
        current_revision=plan.current,
        failed_revision=plan.failed,
        warm_slot=plan.warm_slot,
        image=wanted.image,
        available_image=chart_image if chart_image != wanted.image else None,
        model_commit=wanted.model_commit,
        conditions=_conditions(findings, deployment.status, generation, now),
    )


def with_error(
    status: DeploymentStatus,
    previous: DeploymentStatus,
    reason: str,
    message: str,
    generation: int,
    now: datetime,
) -> DeploymentStatus:
    """For a pass that could not do what it planned. Replicas that serve go on serving."""
    findings = {
        item.type: Finding(item.status == "True", item.reason, item.message) for item in status.conditions
    }
    if not status.ready_replicas:
        findings["Ready"] = Finding(False, reason, message)
    findings |= {"Progressing": Finding(False, reason, message), "Degraded": Finding(True, reason, message)}
    conditions = _conditions(findings, previous, generation, now)
    return status.model_copy(
        update={"observed_generation": generation, "reason": reason, "conditions": conditions}
    )


def _ready(serving: int, desired: int, degraded: Finding) -> Finding:
    if serving:
        return Finding(True, Reason.SERVING, f"{serving} of {desired} replicas serve.")
    if not desired:
        return Finding(False, Reason.SCALED_TO_ZERO, "spec.replicas is 0.")
    if degraded.holds:
        return Finding(False, degraded.reason, degraded.message)
    return Finding(False, Reason.STARTING, "No replica is ready yet. The pods' logs show the progress.")


def _progressing(seen: Observation, plan: Plan) -> Finding:
    serving = sum(replica.serving for replica in plan.new)
    progress = f"{serving} of {seen.desired} replicas serve {plan.wanted}."
    if plan.old or (seen.desired and plan.current not in (None, plan.wanted)):
        return Finding(True, Reason.ROLLING_OUT, progress)
    if serving != seen.desired:
        return Finding(True, Reason.STARTING, progress)
    return Finding(False, Reason.ROLLED_BACK if plan.failed else Reason.SETTLED, progress)


def _degraded(plan: Plan) -> Finding:
    if failed := plan.failed:
        retry = f"Change the spec, or the annotation {RESTART_ANNOTATION}, to try again."
        return Finding(
            True, failed.reason, f"Gave up {failed.name} for {plan.wanted}: {failed.message} {retry}"
        )
    for replica in [*plan.new, *plan.old]:
        if fault := replica.fault:
            return Finding(
                True, fault.reason, f"{replica_name(replica.revision, replica.slot)}: {fault.message}"
            )
    return Finding(False, Reason.HEALTHY, "No replica has a fault.")


def _conditions(
    findings: dict[str, Finding], previous: DeploymentStatus, generation: int, now: datetime
) -> list[Condition]:
    since = {(item.type, item.status == "True"): item.last_transition_time for item in previous.conditions}
    return [
        Condition(
            type=kind,
            status="True" if finding.holds else "False",
            reason=finding.reason,
            message=finding.message,
            observed_generation=generation,
            last_transition_time=since.get((kind, finding.holds), timestamp(now)),
        )
        for kind, finding in findings.items()
    ]


def timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
