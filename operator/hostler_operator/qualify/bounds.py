# SPDX-License-Identifier: Apache-2.0
"""The bounds that evidence must meet with no baseline: its own gates, floors and ceilings, and defaults.

The functions that find breaches return the cause of each, by the name of its gate.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from hostler_api.qualification_settings import QualificationSettings, default_consistency_bound
from hostler_operator.qualify.evidence import LONG_TEXT, Evidence, GateResult, Item, mean
from hostler_operator.qualify.gates.degeneration import MUST_END_ITEMS
from hostler_operator.qualify.gates.texts import CHATS
from hostler_operator.qualify.token_scores import cumulative_nll

PERFORMANCE = "performance"
DEFAULT_CEILING = 2.0  # SmolLM2-135M has about 1 bit per byte, and random weights have over 3.
DEFAULT_FACTUAL_FLOOR = 0.25
_CHAT_ONLY_FACTUAL_FLOOR = 0.75
_PART_CHARACTERS = 4096
_MAX_NLL_GROWTH = 1.5
# Each of these floors bounds the last item of the performance gate whose id has this prefix.
_SPEED_ITEM_PREFIXES = {
    "prefillTokensPerSecond": "prefill-",
    "decodeTokensPerSecond": "decode-c1",
    "acceptanceLength": "acceptance",
}


class _Bound(NamedTuple):
    """One field of the user's `floors` or `ceilings`."""

    kind: Literal["floor", "ceiling"]
    field: str
    limit: float

    @property
    def gate(self) -> str:
        return PERFORMANCE if self.field in _SPEED_ITEM_PREFIXES else self.field

    def measured_in(self, gate: GateResult) -> float | None:
        if self.field not in _SPEED_ITEM_PREFIXES:
            return gate.score
        prefix = _SPEED_ITEM_PREFIXES[self.field]
        return next((item.value for item in reversed(gate.items) if item.id.startswith(prefix)), None)


def bounded_gates(settings: QualificationSettings) -> set[str]:
    """Returns the gates for which the user has set a floor or a ceiling."""
    return {bound.gate for bound in _user_bounds(settings)}


def bounded_by_default(evidence: Evidence) -> set[str]:
    """Returns the gates that the defaults judge. No answers are expected of a model that knows no English."""
    if _knows_no_english(evidence):
        return {"bitsPerByte"}
    return {"bitsPerByte", "factual", "degeneration", LONG_TEXT}


def _knows_no_english(evidence: Evidence) -> bool:
    bits = evidence.gate("bitsPerByte")
    return bits is not None and (bits.score or 0) > DEFAULT_CEILING and not _is_sound_in_chat(evidence)


def _is_sound_in_chat(evidence: Evidence) -> bool:
    """A model tuned for chat alone, as Gemma 4 is, may predict plain text as badly as a broken one."""
    passages = evidence.gate("passages")
    factual = evidence.gate("factual")
    answers = [item for item in passages.items if item.id in CHATS] if passages else []
    if not answers or factual is None:
        return False
    return mean(answers) <= DEFAULT_CEILING and (factual.score or 0) >= _CHAT_ONLY_FACTUAL_FLOOR


def consistency_bound(settings: QualificationSettings, dtype: str | None) -> float:
    return settings.tolerances.consistency or default_consistency_bound(dtype)


def inconsistency(medians: Sequence[Item], bound: float) -> str | None:
    """Returns why the consistency gate fails with these items, if it does."""
    for item in medians:
        if item.value > bound:
            return f"{item.id}: the median log-probability moved by {item.value:.3g}, over {bound:g}"
    return None


def breaches(evidence: Evidence, settings: QualificationSettings) -> dict[str, str]:
    """Finds the gates that fail by themselves or by the user's bounds."""
    causes = {gate.name: gate.detail for gate in evidence.gates if gate.status == "failed"}
    consistency = evidence.gate("consistency")
    if consistency is not None and consistency.items:
        causes.pop(consistency.name, None)  # It is judged anew, since the tolerance may have changed.
        if cause := inconsistency(consistency.items, consistency_bound(settings, evidence.subject.dtype)):
            causes[consistency.name] = cause
    long_passage = evidence.gate(LONG_TEXT)
    wants_long_passage = settings.long_passage is not None and settings.long_passage.tokens > 0
    if wants_long_passage and long_passage is not None and long_passage.status == "skipped":
        causes[LONG_TEXT] = f"longPassage is set, but was not measured ({long_passage.detail})"
    return explicit_breaches(evidence, settings) | causes


def explicit_breaches(evidence: Evidence, settings: QualificationSettings) -> dict[str, str]:
    """Checks the user's floors and ceilings. A bound on something that was not measured is not met."""
    causes: dict[str, str] = {}
    for bound in _user_bounds(settings):
        is_left_out_of_run = bound.gate in evidence.contracts and bound.gate not in evidence.planned
        if bound.gate in causes or is_left_out_of_run:
            continue
        gate = evidence.gate(bound.gate)
        value = None if gate is None else bound.measured_in(gate)
        setting = f"{bound.kind}s.{bound.field}"
        if value is None:
            detail = "the suite has no such gate" if gate is None else gate.detail
            causes[bound.gate] = f"{setting} is set, but was not measured ({detail})"
        elif bound.kind == "floor" and value < bound.limit - 1e-9:
            causes[bound.gate] = f"{value:.4g} is under {setting}, {bound.limit:g}"
        elif bound.kind == "ceiling" and value > bound.limit + 1e-9:
            causes[bound.gate] = f"{value:.4g} is over {setting}, {bound.limit:g}"
    return causes


def default_breaches(evidence: Evidence, settings: QualificationSettings) -> dict[str, str]:
    """Checks the bounds that any sound model meets, each where the user has set no other."""
    bits = evidence.gate("bitsPerByte")
    factual = evidence.gate("factual")
    if bits and factual and bits.status == factual.status == "skipped":
        return {bits.name: f"no text is scored or answered, so nothing is proven: {bits.detail}"}
    if bits and _knows_no_english(evidence):
        if settings.ceilings.bits_per_byte is not None:
            return {}
        cause = f"{bits.score:.4g} is over the default of ceilings.bitsPerByte, {DEFAULT_CEILING:g}"
        if factual and (factual.score or 0) >= DEFAULT_FACTUAL_FLOOR:
            advice = "If it is tuned for chat alone, as Gemma 4 is, raise that ceiling and set floors.factual"
            return {bits.name: f"{cause}, though the model answers questions. {advice}"}
        return {bits.name: f"{cause}, which any sound model meets"}
    causes = {}
    score = factual.score if factual else None
    if settings.floors.factual is None and score is not None and score < DEFAULT_FACTUAL_FLOOR:
        causes["factual"] = f"{score:.4g} is under the default of floors.factual, {DEFAULT_FACTUAL_FLOOR:g}"
    degeneration = evidence.gate("degeneration")
    if degeneration and settings.floors.degeneration is None:
        short_answers = [item.value for item in degeneration.items if item.id in MUST_END_ITEMS]
        if short_answers and not any(short_answers):
            cause = f"none of {len(short_answers)} short answers is text that ends"
            causes[degeneration.name] = f"{cause}; check the model's end token, or set floors.degeneration"
    long_passage = evidence.gate(LONG_TEXT)
    if long_passage and long_passage.items and (collapse := _long_range_collapse(long_passage.items[0])):
        causes[LONG_TEXT] = collapse
    return causes


def _long_range_collapse(passage: Item) -> str | None:
    """Finds a part of the long passage that is much harder than the first. The text is alike throughout."""
    nll = cumulative_nll(passage.tokens or "", int(passage.weight))
    offsets = list(nll)
    part_ends = range(offsets[-1], offsets[0] + _PART_CHARACTERS, -_PART_CHARACTERS)
    cuts = sorted({offsets[0], *(offsets[bisect_left(offsets, end)] for end in part_ends)})
    rates = {end: (nll[end] - nll[start]) / (end - start) for start, end in pairwise(cuts)}
    for end, rate in rates.items():
        first_rate = rates[cuts[1]]
        if first_rate > 0 and rate > _MAX_NLL_GROWTH * first_rate:
            return (
                f"by token {offsets.index(end):,}, bits per byte are {rate / first_rate:.1f} times those"
                " at the start; check the model's RoPE settings, or lower engine.maxModelLen"
            )
    return None


def _user_bounds(settings: QualificationSettings) -> Iterator[_Bound]:
    for field, limit in settings.floors.model_dump(exclude_none=True).items():
        yield _Bound("floor", field, limit)
    for field, limit in settings.ceilings.model_dump(exclude_none=True).items():
        yield _Bound("ceiling", field, limit)
