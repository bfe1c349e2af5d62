# SPDX-License-Identifier: Apache-2.0
"""What one record must meet by itself: its own gates, and the user's floors and ceilings."""

from collections.abc import Iterator, Sequence

from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.qualify.evidence import Evidence, GateResult, Item

PERFORMANCE = "performance"
# The last item whose id starts so is the one that a floor bounds.
_SPEEDS = {
    "prefillTokensPerSecond": "prefill-",
    "decodeTokensPerSecond": "decode-c1",
    "acceptanceLength": "acceptance",
}


def bounded_gates(settings: QualificationSettings) -> set[str]:
    return {gate for gate, *_ in _bounds(settings)}


def consistency_bound(settings: QualificationSettings, dtype: str | None) -> float:
    return settings.tolerances.consistency or (0.01 if dtype == "float32" else 0.25)


def inconsistency(medians: Sequence[Item], bound: float) -> str | None:
    over = next((item for item in medians if item.value > bound), None)
    if over is None:
        return None
    return f"{over.id}: the median log-probability moved by {over.value:.3g}, over {bound:g}"


def breaches(evidence: Evidence, settings: QualificationSettings) -> dict[str, str]:
    """Why each gate fails. A bound on something that was not measured is not met."""
    found = {gate.name: gate.detail for gate in evidence.gates if gate.status == "failed"}
    if (consistency := evidence.gate("consistency")) is not None and consistency.items:
        found.pop(consistency.name, None)  # its medians are judged anew, since the tolerance may have changed
        if breach := inconsistency(consistency.items, consistency_bound(settings, evidence.subject.dtype)):
            found[consistency.name] = breach
    for name, kind, field, bound in _bounds(settings):
        if name in found or (name in evidence.contracts and name not in evidence.planned):
            continue
        gate = evidence.gate(name)
        value = None if gate is None else _measured(gate, field)
        if value is None:
            cause = "the suite has no such gate" if gate is None else gate.detail
            found[name] = f"{kind}s.{field} is set, but was not measured ({cause})"
        elif (value < bound - 1e-9) if kind == "floor" else (value > bound + 1e-9):
            side = "under" if kind == "floor" else "over"
            found[name] = f"{value:.4g} is {side} {kind}s.{field}, {bound:g}"
    return found


def _bounds(settings: QualificationSettings) -> Iterator[tuple[str, str, str, float]]:
    for kind, bounds in (("floor", settings.floors), ("ceiling", settings.ceilings)):
        for field, bound in bounds.model_dump(exclude_none=True).items():
            yield PERFORMANCE if field in _SPEEDS else field, kind, field, bound


def _measured(gate: GateResult, field: str) -> float | None:
    if field not in _SPEEDS:
        return gate.score
    return next((item.value for item in reversed(gate.items) if item.id.startswith(_SPEEDS[field])), None)
