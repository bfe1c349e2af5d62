# SPDX-License-Identifier: Apache-2.0
"""What `hostler status` prints: one deployment in detail or a list of them, as text, Markdown or JSON."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import ValidationError

from hostler_api.reasons import Reason
from hostler_api.schema import Schema
from hostler_api.status import DeploymentStatus, RevisionVerdict, Vitals
from hostler_operator.commands.snapshot import DeploymentSnapshot
from hostler_operator.qualify.report import format_report
from hostler_operator.qualify.verdict import Verdict, contract_obstacle, judge
from hostler_operator.resources.evidence import EvidenceRecord
from hostler_operator.resources.metadata import RESTART_ANNOTATION, Manifest
from hostler_operator.rollout.requests import Requests

State = Literal["Degraded", "Unseen", "Progressing", "Paused", "Healthy"]
_MOST_PRESSING_FIRST: tuple[State, ...] = ("Degraded", "Unseen", "Progressing", "Paused", "Healthy")
_FLEET_HEADER = ("Namespace", "Name", "State", "Serving", "Reason", "Tokens/s", "Hits", "Queue", "Model")
_SHOWN_LOG_LINES = 10
_SHOWN_DRAFTS = 7


def deployment_report(snapshot: DeploymentSnapshot, revision: str | None, markdown: bool) -> str:
    """Describes one deployment, with the evidence and the log of `revision` or else of the target."""
    metadata = snapshot.deployment.metadata
    status = snapshot.deployment.status
    shown = snapshot.find_revision(revision) if revision else status.target_revision
    desired = (
        snapshot.deployment.spec.replicas if status.desired_replicas is None else status.desired_replicas
    )
    summary = f"{status.reason or 'No status yet'}: {status.ready_replicas} of {desired} replicas serve"
    conditions = [(item.type, item.status, item.reason, item.message) for item in status.conditions]
    sections = {
        f"{metadata.namespace}/{metadata.name}": f"{summary} at {status.url}",
        "Conditions": _table(("Condition", "Status", "Reason", "Message"), conditions, markdown),
        "Revisions": _table(("Revision", "Role", "Verdict", "Image"), _revision_rows(snapshot), markdown),
        "Last five minutes": _vitals_section(status.vitals) if status.vitals else "",
        "Remedies": _bullets(f"{item.field}={item.value}, for {item.reason}" for item in status.remedies),
    }
    if shown and (record := snapshot.evidence_records.get(shown)) is not None:
        sections[f"Evidence of {shown}"] = _evidence_section(snapshot, record, markdown)
        sections[f"End of the log of {shown}"] = _log_section(record, markdown)
    sections["Next"] = _bullets(_next_steps(snapshot))
    text = "\n\n".join(
        f"## {title}\n\n{body}" if markdown else f"{title}\n{body}"
        for title, body in sections.items()
        if body
    )
    return _without_control_characters(text)


def deployment_document(snapshot: DeploymentSnapshot) -> dict[str, Any]:
    """Describes one deployment for `-o json`."""
    revisions = []
    for name, revision in snapshot.revisions.items():
        verdict = snapshot.evidence_records[name].verdict
        revisions.append(
            {
                "name": name,
                "image": revision.image,
                "modelCommit": revision.model_commit,
                "verdict": verdict.model_dump(exclude_none=True) if verdict else None,
            }
        )
    entry = _fleet_entry(snapshot.deployment.model_dump(exclude_none=True))
    return entry.model_dump(exclude_none=True) | {"revisions": revisions, "next": _next_steps(snapshot)}


def _revision_rows(snapshot: DeploymentSnapshot) -> list[tuple[str, ...]]:
    status = snapshot.deployment.status
    roles = {
        "current": status.current_revision,
        "target": status.target_revision,
        "previous": status.previous_revision,
        "failed": status.failed_revision.name if status.failed_revision else None,
    }
    rows: list[tuple[str, ...]] = []
    for name, revision in snapshot.revisions.items():
        verdict = snapshot.evidence_records[name].verdict
        outcome = "-" if verdict is None else verdict.outcome + (f" ({verdict.gate})" if verdict.gate else "")
        role = ", ".join(role for role, holder in roles.items() if holder == name)
        rows.append((name, role or "-", outcome, revision.image))
    return rows


def _vitals_section(vitals: Vitals) -> str:
    device_hits = _percent(vitals.prefix_hit_percent)
    tier_hits = _percent(vitals.external_hit_percent)
    lines = [
        f"Tokens a second: {vitals.prompt_tokens_per_second} in, {vitals.generation_tokens_per_second} out",
        f"Prefix hits: {device_hits} on the device, {tier_hits} in the tiers",
        f"Peaks: {vitals.running} running, {vitals.waiting} waiting, "
        f"{vitals.kv_cache_usage_percent}% of the cache",
        f"Preemptions {vitals.preemptions}, out of memory {vitals.ooms}, restarts {vitals.restarts}",
    ]
    if vitals.acceptance_percents:
        by_position = ", ".join(map(_percent, vitals.acceptance_percents[:_SHOWN_DRAFTS]))
        by_position += ", ..." * (len(vitals.acceptance_percents) > _SHOWN_DRAFTS)
        lines.append(f"Speculation: {vitals.acceptance_length} tokens a step ({by_position})")
    lines += [f"Route {name} is on, and is lossy" for name in vitals.lossy_routes]
    lines += [f"Route {fallback}" for fallback in vitals.fallbacks]
    lines += vitals.links
    return _bullets(lines)


def _evidence_section(snapshot: DeploymentSnapshot, record: EvidenceRecord, markdown: bool) -> str:
    evidence = record.evidence
    if evidence is None:
        return ""
    if evidence.pending:
        return f"{len(evidence.gates)} of {len(evidence.planned)} gates have run; next: {evidence.pending[0]}"
    stored = record.verdict
    baseline = None
    if stored is not None and stored.baseline in snapshot.evidence_records:
        baseline = snapshot.evidence_records[stored.baseline].finished_evidence
    if baseline is not None and contract_obstacle(evidence.contracts, baseline):
        baseline = None
    verdict = judge(evidence, baseline, snapshot.deployment.spec.qualification)
    if stored is not None:
        verdict = _with_stored_outcome(verdict, stored)
    return format_report(evidence, verdict, markdown=markdown)


def _with_stored_outcome(verdict: Verdict, stored: RevisionVerdict) -> Verdict:
    """The stored verdict stands, though its baseline or the bounds may since have changed."""
    if stored.gate:
        failures = verdict.failures if stored.gate in verdict.failures else {stored.gate: stored.message}
        return replace(verdict, outcome="Fail", message=stored.message, failures=failures)
    if stored.outcome == "NotComparable":
        return replace(verdict, outcome="NotComparable", message=stored.message, failures={})
    return replace(verdict, outcome="Pass", message=stored.message, failures={})


def _log_section(record: EvidenceRecord, markdown: bool) -> str:
    indent = "    " if markdown else "  "
    return "\n".join(indent + line for line in (record.log or "").splitlines()[-_SHOWN_LOG_LINES:])


def _next_steps(snapshot: DeploymentSnapshot) -> list[str]:
    metadata = snapshot.deployment.metadata
    status = snapshot.deployment.status
    where = f"{metadata.name} -n {metadata.namespace}"
    reasons = {item.reason for item in status.conditions}
    restart = f'`kubectl annotate infd {where} --overwrite {RESTART_ANNOTATION}="$(date +%s)"`'
    requests = Requests(metadata.annotations, status.spec_revision_since or metadata.generation)
    steps = []
    if status.observed_generation != metadata.generation:
        steps.append("The operator has not seen the spec. Is it running?")
    if reasons & {Reason.DOWNLOADING, Reason.STARTING, Reason.ROLLING_OUT}:
        steps.append(f"Follow it: `kubectl get infd {where} --watch`")
    if Reason.PAUSED in reasons:
        steps.append("Set spec.paused to false to go on.")
    if Reason.COMPARING_TRAFFIC in reasons:
        steps.append(f"Send it traffic, or skip the pauses: `hostler promote {where} --reason WHY`")
    if Reason.AWAITING_ADMISSION in reasons:
        steps.append(f"See why it waits: `kubectl describe workloads -n {metadata.namespace}`")
    if Reason.AWAITING_APPROVAL in reasons:
        steps.append(f"Allow the outage: `hostler approve {where}`")
    if any(item.type == "Degraded" and item.status == "True" for item in status.conditions):
        steps.append(f"Look up {status.reason} in docs/guides/troubleshooting.md.")
    if Reason.QUALIFICATION_FAILED in reasons:
        steps.append(f"Override the verdict: `hostler promote {where} --reason WHY`")
    if status.failed_revision is not None:
        steps.append(f"Mend the spec, or try the same again: {restart}")
    if requests.rollback_of(status.spec_revision or "") in snapshot.revisions:
        steps.append(f"A rollback overrides the spec. Mend the spec, or `hostler rollback {where} --cancel`")
    if status.remedies:
        steps.append("Put the remedies into your manifest to keep them.")
    if status.available_image is not None:
        steps.append(f"Adopt {status.available_image}: {restart}")
    return steps or ["Nothing."]


class FleetEntry(Schema):
    """One deployment in the list."""

    namespace: str
    name: str
    model: str
    state: State
    message: str | None = None
    """What the condition behind a state other than Healthy says."""
    status: DeploymentStatus


def fleet_entries(documents: Iterable[Manifest]) -> list[FleetEntry]:
    """Returns an entry for each deployment, the most pressing first."""
    return sorted(
        map(_fleet_entry, documents),
        key=lambda entry: (_MOST_PRESSING_FIRST.index(entry.state), entry.namespace, entry.name),
    )


def fleet_report(fleet: list[FleetEntry], markdown: bool) -> str:
    if not fleet:
        return "There is no InferenceDeployment here. -A looks in every namespace."
    counts = ", ".join(f"{count} {state}" for state, count in Counter(entry.state for entry in fleet).items())
    problems = [
        (f"{entry.namespace}/{entry.name}", entry.message or "")
        for entry in fleet
        if entry.state in ("Degraded", "Unseen")
    ]
    sections = [
        _table(_FLEET_HEADER, [_fleet_row(entry) for entry in fleet], markdown),
        _table(("Deployment", "Problem"), problems, markdown),
        f"{len(fleet)} in all: {counts}",
    ]
    return _without_control_characters("\n\n".join(filter(None, sections)))


def fleet_document(fleet: list[FleetEntry]) -> dict[str, Any]:
    return {"items": [entry.model_dump(exclude_none=True) for entry in fleet]}


def _fleet_entry(document: Manifest) -> FleetEntry:
    """Reads a deployment without validating its spec, so that one broken resource hides no other."""
    metadata = document["metadata"]
    try:
        status = DeploymentStatus.model_validate(document.get("status", {}))
    except ValidationError:
        status = DeploymentStatus()
    messages = {item.type: item.message for item in status.conditions if item.status == "True"}
    state = next((state for state in _MOST_PRESSING_FIRST if state in messages), None)
    if status.observed_generation != metadata.get("generation", 1):
        state = "Unseen"
    elif state is None:
        state = "Paused" if document["spec"].get("paused") else "Healthy"
    return FleetEntry(
        namespace=metadata["namespace"],
        name=metadata["name"],
        model=document["spec"]["model"]["source"],
        state=state,
        message="The operator has not seen the spec." if state == "Unseen" else messages.get(state),
        status=status,
    )


def _fleet_row(entry: FleetEntry) -> tuple[str, ...]:
    status = entry.status
    vitals = status.vitals
    desired = "-" if status.desired_replicas is None else status.desired_replicas
    return (
        entry.namespace,
        entry.name,
        entry.state,
        f"{status.ready_replicas}/{desired}",
        status.reason or "-",
        str(vitals.generation_tokens_per_second) if vitals else "-",
        _percent(vitals.prefix_hit_percent) if vitals else "-",
        str(vitals.waiting) if vitals else "-",
        entry.model,
    )


def _percent(value: int | None) -> str:
    return "-" if value is None else f"{value}%"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool) -> str:
    if not rows:
        return ""
    cells = [[" ".join(cell.split()) for cell in row] for row in [header, *rows]]
    if markdown:
        cells = [[re.sub(r"([\\|<\[`*])", r"\\\1", cell) for cell in row] for row in cells]
        return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(header), *cells[1:]])
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _without_control_characters(text: str) -> str:
    """Pods' logs and messages must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
