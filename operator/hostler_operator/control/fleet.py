# SPDX-License-Identifier: Apache-2.0
"""`hostler status` for many deployments, and as JSON."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ValidationError

from hostler_api.schema import Schema
from hostler_api.status import DeploymentStatus
from hostler_operator.control.screen import next_steps
from hostler_operator.control.snapshot import Snapshot
from hostler_operator.control.text import printable, table
from hostler_operator.resources.metadata import Manifest

State = Literal["Degraded", "Unseen", "Progressing", "Paused", "Healthy"]
_MOST_PRESSING_FIRST: tuple[State, ...] = ("Degraded", "Unseen", "Progressing", "Paused", "Healthy")
_HEADER = ("Namespace", "Name", "State", "Serving", "Reason", "Tokens/s", "Hits", "Queue", "Model")


class Entry(Schema):
    namespace: str
    name: str
    model: str
    state: State
    message: str | None = None
    """What the condition behind a state other than Healthy says."""
    status: DeploymentStatus


def entry_of(document: Manifest) -> Entry:
    """It does not validate the spec, so that one broken resource hides no other."""
    metadata = document["metadata"]
    try:
        status = DeploymentStatus.model_validate(document.get("status", {}))
    except ValidationError:
        status = DeploymentStatus()
    holding = {item.type: item.message for item in status.conditions if item.status == "True"}
    state = next((state for state in _MOST_PRESSING_FIRST if state in holding), None)
    if status.observed_generation != metadata.get("generation", 1):
        state = "Unseen"
    state = state or ("Paused" if document["spec"].get("paused") else "Healthy")
    return Entry(
        namespace=metadata["namespace"],
        name=metadata["name"],
        model=document["spec"]["model"]["source"],
        state=state,
        message="The operator has not seen the spec." if state == "Unseen" else holding.get(state),
        status=status,
    )


def fleet_of(documents: Iterable[Manifest]) -> list[Entry]:
    return sorted(
        map(entry_of, documents),
        key=lambda entry: (_MOST_PRESSING_FIRST.index(entry.state), entry.namespace, entry.name),
    )


def fleet_screen(fleet: list[Entry], markdown: bool) -> str:
    if not fleet:
        return "There is no InferenceDeployment here. -A looks in every namespace."
    counts = ", ".join(f"{count} {state}" for state, count in Counter(entry.state for entry in fleet).items())
    problems = [
        (f"{entry.namespace}/{entry.name}", entry.message or "")
        for entry in fleet
        if entry.state in ("Degraded", "Unseen")
    ]
    parts = [
        table(_HEADER, [_row(entry) for entry in fleet], markdown),
        table(("Deployment", "Problem"), problems, markdown),
        f"{len(fleet)} in all: {counts}",
    ]
    return printable("\n\n".join(filter(None, parts)))


def fleet_document(fleet: list[Entry]) -> dict[str, Any]:
    return {"items": [entry.model_dump(exclude_none=True) for entry in fleet]}


def deployment_document(snapshot: Snapshot) -> dict[str, Any]:
    revisions = [
        {"name": name, "image": revision.image, "modelCommit": revision.model_commit}
        | {"verdict": (verdict := snapshot.dossiers[name].verdict) and verdict.model_dump(exclude_none=True)}
        for name, revision in snapshot.revisions.items()
    ]
    entry = entry_of(snapshot.deployment.model_dump(exclude_none=True))
    return entry.model_dump(exclude_none=True) | {"revisions": revisions, "next": next_steps(snapshot)}


def _row(entry: Entry) -> tuple[str, ...]:
    status, vitals = entry.status, entry.status.vitals
    desired = "-" if status.desired_replicas is None else status.desired_replicas
    return (
        *(entry.namespace, entry.name, entry.state, f"{status.ready_replicas}/{desired}"),
        status.reason or "-",
        str(vitals.generation_tokens_per_second) if vitals else "-",
        f"{vitals.prefix_hit_percent}%" if vitals and vitals.prefix_hit_percent is not None else "-",
        str(vitals.waiting) if vitals else "-",
        entry.model,
    )
