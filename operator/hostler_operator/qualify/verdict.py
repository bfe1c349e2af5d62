# SPDX-License-Identifier: Apache-2.0
"""The verdict on a record, alone or paired with the last good one. It is a pure function of the two."""

from dataclasses import dataclass, field
from typing import Literal

from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.qualify.bounds import bounded_gates, breaches
from hostler_operator.qualify.evidence import Evidence
from hostler_operator.qualify.pairing import Pair, pair


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["Pass", "Fail", "NotComparable"]
    message: str
    failures: dict[str, str] = field(default_factory=dict)
    """Why each gate failed, in the order they ran."""
    pairs: dict[str, Pair] = field(default_factory=dict)
    unjudged: tuple[str, ...] = ()
    """Gates whose score had neither a baseline nor a bound."""

    @property
    def gate(self) -> str | None:
        return next(iter(self.failures), None)


def judge(
    evidence: Evidence, baseline: Evidence | None, settings: QualificationSettings, *, whole: bool = False
) -> Verdict:
    """A run of some gates, like a canary, is judged on those. With `whole` it needs all the baseline's."""
    if flaw := evidence.flaw():
        return Verdict("NotComparable", f"The record cannot be judged: {flaw}.")
    obstacle = _obstacle(evidence, baseline) if baseline is not None else None
    absent = [name for name in baseline.planned if name not in evidence.planned] if baseline else []
    if whole and absent:
        obstacle = obstacle or f"the candidate lacks {', '.join(absent)}"
    pairs = {}
    for gate in evidence.gates if baseline is not None and not obstacle else ():
        before = baseline.gate(gate.name) if baseline is not None else None
        if before is not None and (paired := pair(gate, before, settings.tolerances)):
            pairs[gate.name] = paired
    causes = {name: paired.regression for name, paired in pairs.items() if paired.regression}
    causes |= breaches(evidence, settings)
    failures = {name: causes[name] for name in [*evidence.planned, *causes] if name in causes}
    judged = pairs.keys() | bounded_gates(settings)
    unjudged = tuple(
        gate.name for gate in evidence.gates if gate.status == "scored" and gate.name not in judged
    )

    if failures:
        first, *others = failures
        also = f" Also failed: {', '.join(others)}." if others else ""
        message = f"The {first} gate failed: {failures[first].removesuffix('.')}.{also}"
        return Verdict("Fail", message, failures, pairs, unjudged)
    if obstacle:
        return Verdict("NotComparable", f"The records are not comparable: {obstacle}.", unjudged=unjudged)
    if all(gate.status == "skipped" for gate in evidence.gates):
        return Verdict("NotComparable", "There is nothing to judge: every gate was skipped.")
    return Verdict("Pass", _summary(evidence, bool(pairs), unjudged, absent), {}, pairs, unjudged)


def _obstacle(evidence: Evidence, baseline: Evidence) -> str | None:
    if flaw := baseline.flaw():
        return f"in the baseline, {flaw}"
    # Results of another tool pair where both records have them. Our own suite must be the same whole.
    shared = evidence.imported.keys() & baseline.imported.keys()
    ours, theirs = evidence.contracts | evidence.imported, baseline.contracts | baseline.imported
    for name in sorted(evidence.contracts.keys() | baseline.contracts.keys() | shared):
        if name not in ours or name not in theirs:
            return f"only one has the {name} gate"
        if ours[name].dataset != theirs[name].dataset:
            return f"{name} asked other questions"
        if ours[name].method != theirs[name].method:
            return f"{name} was measured another way"
        now, before = evidence.gate(name), baseline.gate(name)
        if now and before and now.score is not None and before.score is not None:
            same = [(item.id, item.weight) for item in now.items] == [
                (item.id, item.weight) for item in before.items
            ]
            if not same:
                return f"{name} has other items"
    return None if set(evidence.planned) & set(baseline.planned) else "they have no gate in common"


def _summary(evidence: Evidence, paired: bool, unjudged: tuple[str, ...], absent: list[str]) -> str:
    skipped = [gate.name for gate in evidence.gates if gate.status == "skipped"]
    sentences = ["No gate failed, and no score fell behind the baseline." if paired else "No gate failed."]
    if unjudged:
        sentences.append(f"Recorded with no baseline or bound to meet: {', '.join(unjudged)}.")
    if skipped:
        sentences.append(f"Skipped: {', '.join(skipped)}.")
    if absent:
        sentences.append(f"In the baseline, but not run: {', '.join(absent)}.")
    return " ".join(sentences)
