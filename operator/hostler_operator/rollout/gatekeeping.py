# SPDX-License-Identifier: Apache-2.0
"""Whether the target revision has proven itself, and what has to be measured before that can be said."""

from dataclasses import dataclass

from hostler_api.reasons import Reason
from hostler_api.status import RevisionVerdict
from hostler_operator.health.diagnosis import Fault
from hostler_operator.qualify.evidence import Evidence
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.verdict import judge
from hostler_operator.resources.dossier import Dossier, dossier_name, read_dossier
from hostler_operator.rollout.children import Children
from hostler_operator.rollout.state import Observation, Replica


@dataclass(frozen=True)
class Standing:
    proven: bool
    verdict: RevisionVerdict | None = None
    candidate: Replica | None = None
    """The replica of the target to run the gates on."""
    baseline: Replica | None = None
    """The replica of the current revision to measure again, since it has no evidence of today's suite."""
    stalled_by: str | None = None
    """What has kept the gates from running for longer than rollout.stallTimeout."""

    @property
    def rejection(self) -> Fault | None:
        if self.verdict is not None and not self.proven:
            return Fault(Reason.QUALIFICATION_FAILED, self.verdict.message)
        if self.stalled_by is not None and not self.proven:
            return Fault(Reason.QUALIFICATION_STALLED, f"The gates cannot finish: {self.stalled_by}")
        return None


def dossier_of(children: Children, revision: str) -> Dossier:
    return read_dossier(children["ConfigMap"].get(dossier_name(revision)))


def settled_standing(
    seen: Observation, children: Children, *, enabled: bool, promotion: str | None, is_rollback: bool
) -> Standing | None:
    """The standing of a target that needs no gates. None means that it does."""
    stored = dossier_of(children, seen.target).verdict
    outcome = stored.outcome if stored else None
    is_admitted = any(replica.admitted for replica in seen.replicas if replica.revision == seen.target)
    if seen.target == seen.current or is_admitted or (is_rollback and outcome in ("Pass", "Promoted")):
        return Standing(True, stored)
    if promotion is not None:
        if outcome == "Promoted":
            return Standing(True, stored)
        overridden = f" This overrides: {stored.message}" if stored else ""
        message = f"Promoted by a user: {promotion.removesuffix('.')}.{overridden}"
        earlier = stored or RevisionVerdict(revision=seen.target, outcome="Promoted", message="")
        return Standing(True, earlier.model_copy(update={"outcome": "Promoted", "message": message}))
    if not enabled:
        return Standing(True)
    if seen.current and seen.failed and (seen.failed.name, seen.failed.terms) == (seen.target, seen.terms):
        return Standing(False, stored if seen.failed.reason == Reason.QUALIFICATION_FAILED else None)
    return None


def standing_by_gates(
    seen: Observation, children: Children, suite: Suite, first_baseline: Evidence | None
) -> Standing:
    """`first_baseline` is the user's own record, which counts only where no revision has served."""
    baseline, to_measure = first_baseline, None
    if seen.current is not None:
        of_current = dossier_of(children, seen.current)
        baseline = of_current.baseline_for(suite)
        if _evidence_of_suite(of_current, suite) is None:
            # One that is still loading is waited for. With none, the gates that did not change still pair.
            able = [
                item
                for item in seen.replicas
                if item.revision == seen.current and (item.serving or not item.fault)
            ]
            to_measure = min(able, key=lambda item: (not item.serving, item.slot), default=None)

    # Evidence from an earlier rollout of this revision is void: its files or its node may have changed.
    dossier = dossier_of(children, seen.target)
    candidates = sorted(
        (item for item in seen.replicas if item.revision == seen.target), key=lambda item: item.slot
    )
    examined = [
        item for item in candidates if children.stateful_set_of(item)["metadata"]["uid"] == dossier.candidate
    ]
    evidence = _evidence_of_suite(dossier, suite) if examined else None
    if evidence is None:
        ready = next((item for item in [*examined, *candidates] if item.ready), None)
        return Standing(False, candidate=ready, baseline=to_measure)
    if to_measure is not None:
        return Standing(False, baseline=to_measure)

    judged = judge(evidence, baseline, suite.settings)
    verdict = RevisionVerdict(
        revision=seen.target,
        outcome=judged.outcome,
        message=judged.message,
        gate=judged.gate,
        baseline=seen.current if baseline else None,
    )
    return Standing(judged.outcome == "Pass", verdict)


def _evidence_of_suite(dossier: Dossier, suite: Suite) -> Evidence | None:
    evidence = dossier.evidence
    return evidence if evidence and not evidence.pending and evidence.suite == suite.digest else None
