# SPDX-License-Identifier: Apache-2.0
"""The paired test of a candidate's evidence against a baseline's.

Gates compare item by item. Passages compare token by token, as the relative change of their negative
log-likelihood (NLL) with its standard error. The functions that find regressions return causes by gate.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from hostler_api.qualification_settings import Tolerances
from hostler_operator.qualify.evidence import LONG_TEXT, SHORT_TEXTS, TEXT_GATES, Evidence, GateResult, Item
from hostler_operator.qualify.gates.long_passage import DEFAULT_TOKENS
from hostler_operator.qualify.gates.performance import ACCEPTANCE
from hostler_operator.qualify.token_scores import count_tokens, cumulative_nll

_SPAN_CHARACTERS = 64  # Neighbouring tokens move together, so the samples are spans of about 15.
_SPANS_PER_PART = 64
_MIN_SPANS = 4
_MAX_FIRST_TOKEN_CHARACTERS = 10  # Only a tokenizer that puts a token before a text scores its first.
_SAME_MODEL_FRACTION = 0.01  # Records whose bits per byte are this close are taken to be of one model.
_MIN_CONTEXT_COVERAGE = 0.9  # The long passage is cut to a little under its length.
_Z_SIGNIFICANT = 2.5
_Z_UPPER_BOUND = 2.0
_Z_SIGNIFICANT_PART = 3.5  # It is higher, since a record has dozens of parts.
_Z_SIGNIFICANT_ANSWERS = 2.0
_Z_SIGNIFICANT_COMBINED = 3.0


@dataclass(frozen=True)
class Rise:
    """How much bits per byte rose, as a fraction of the baseline's."""

    fraction: float
    error: float | None
    """The standard error. It is unknown where a record has no scores by token."""

    def __str__(self) -> str:
        return f"{self.fraction:+.2%}" + ("" if self.error is None else f" (standard error {self.error:.2%})")

    @property
    def z_score(self) -> float:
        return 0 if self.error is None else self.fraction / max(self.error, 1e-4)

    @property
    def is_significant(self) -> bool:
        return self.z_score > _Z_SIGNIFICANT

    @property
    def upper_bound(self) -> float:
        """The rise with its margin. Noise alone must not refuse a revision, so only a real rise gets one."""
        margin = _Z_UPPER_BOUND * (self.error or 0) if self.is_significant else 0
        return self.fraction + margin


@dataclass(frozen=True)
class TextComparison:
    """The change in bits per byte on the short passages together, or on the long one."""

    gate: str
    rise: Rise
    parts: dict[str, Rise]
    """The rise on each short passage or each part of the long one, by the words that name it."""

    @property
    def name(self) -> str:
        return "the long passage" if self.gate == LONG_TEXT else "the passages"

    def regression(self, tolerance: float) -> str | None:
        """Returns why the whole text or one part of it got worse by more than the tolerance, if it did."""
        limit = f"tolerances.bitsPerByte, {100 * tolerance:g}%"
        if self.rise.upper_bound > tolerance + 1e-9:
            verb = "is" if self.rise.fraction > tolerance else "may be"
            return f"bits per byte rose by {self.rise} on {self.name}, which {verb} over {limit}"
        if self.gate != LONG_TEXT and self.rise.fraction < -_SAME_MODEL_FRACTION:
            return None  # A better model need not be better at every kind of text.
        for name, rise in sorted(self.parts.items(), key=lambda part: -part[1].fraction):
            if rise.error is not None and rise.fraction - _Z_SIGNIFICANT_PART * rise.error > tolerance:
                return f"bits per byte rose by {rise} on {name}, which is over {limit}"
        return None


def compare_texts(evidence: Evidence, baseline: Evidence) -> list[TextComparison]:
    """Compares the short passages, and then the long one, as far as both records scored them."""
    comparisons = []
    short_items = [
        (gate, before, now)
        for gate in SHORT_TEXTS
        for before, now in _shared_items(evidence, baseline, gate)
        if before.weight == now.weight
    ]
    if short_items:
        all_spans: list[_Span] = []
        parts = {}
        for _, before, now in short_items:
            spans = _paired_spans(before, now)
            all_spans += spans
            parts[f"passage {now.id}"] = _rise(spans)
        has_tokens = all(before.tokens and now.tokens for _, before, now in short_items)
        first_gate = short_items[0][0]
        comparisons.append(TextComparison(first_gate, _rise(all_spans, has_error=has_tokens), parts))
    for before, now in _shared_items(evidence, baseline, LONG_TEXT):
        if before.tokens and now.tokens and (spans := _paired_spans(before, now)):
            comparisons.append(TextComparison(LONG_TEXT, _rise(spans), _long_passage_parts(spans)))
    return comparisons


def text_regressions(texts: Sequence[TextComparison], tolerances: Tolerances) -> dict[str, str]:
    return {text.gate: cause for text in texts if (cause := text.regression(tolerances.bits_per_byte))}


def untested_positions(
    evidence: Evidence, baseline: Evidence, texts: Sequence[TextComparison]
) -> dict[str, str]:
    """Fails the long passage if the RoPE or window settings changed and too little of it was compared.

    Short prompts say nothing of such a change, and only a user may settle for less text.
    """
    now = evidence.subject
    before = baseline.subject
    long_passage = evidence.gate(LONG_TEXT)
    if None in (now.positions, before.positions) or now.positions == before.positions:
        return {}
    if long_passage is None or evidence.contracts[LONG_TEXT].method.get("tokens") is not None:
        return {}
    if now.weights != before.weights and any(
        abs(text.rise.fraction) > _SAME_MODEL_FRACTION for text in texts
    ):
        return {}
    cause = "the model's RoPE or window settings changed, which only a long passage can judge"
    if long_passage.status == "skipped":
        return {LONG_TEXT: f"{cause}, and none ran ({long_passage.detail})"}
    wanted = min(now.context or 0, before.context or 0, DEFAULT_TOKENS)
    items = [item for both in _shared_items(evidence, baseline, LONG_TEXT) for item in both]
    compared = min((count_tokens(item.tokens or "") for item in items), default=0)
    if compared >= _MIN_CONTEXT_COVERAGE * wanted:
        return {}
    shortfall = f"only {compared:,} of {wanted:,} tokens were compared"
    return {LONG_TEXT: f"{cause}, and {shortfall}; set qualification.longPassage"}


def drift(
    evidence: Evidence, baseline: Evidence, kept: Mapping[str, Evidence], tolerances: Tolerances
) -> dict[str, str]:
    """Compares with the best `kept` revision, so that small steps cannot add up past the tolerance."""
    has_same_weights = evidence.subject.weights and evidence.subject.weights == baseline.subject.weights
    if has_same_weights and not any(text.rise.is_significant for text in compare_texts(evidence, baseline)):
        return {}  # Near the bound, noise would otherwise refuse an edit that changes no answer.
    return {
        text.gate: f"it has drifted from the best kept revision, {name}: {cause}"
        for name, text in _compare_with_kept(evidence, baseline, kept, tolerances)
        if (cause := text.regression(tolerances.bits_per_byte))
    }


def best_kept(
    evidence: Evidence, baseline: Evidence, kept: Mapping[str, Evidence], tolerances: Tolerances
) -> str | None:
    """Returns the revision that `evidence` is furthest behind, if it is behind any by more than rounding."""
    behind = [
        name
        for name, text in _compare_with_kept(evidence, baseline, kept, tolerances)
        if text.rise.fraction > (text.rise.error or 1e-4)
    ]
    return behind[-1] if behind else None


def _compare_with_kept(
    evidence: Evidence, baseline: Evidence, kept: Mapping[str, Evidence], tolerances: Tolerances
) -> list[tuple[str, TextComparison]]:
    """Returns each comparison with the name of its revision. The largest rise comes last.

    A record that the baseline itself would fail against does not count: that step was to another model, or
    was a trade that somebody accepted.
    """
    comparisons = []
    for name, earlier in kept.items():
        baseline_texts = compare_texts(baseline, earlier)
        if baseline_texts and not text_regressions(baseline_texts, tolerances):
            comparisons += [(name, text) for text in compare_texts(evidence, earlier)]
    return sorted(comparisons, key=lambda named: named[1].rise.fraction)


def _shared_items(evidence: Evidence, baseline: Evidence, gate: str) -> Iterator[tuple[Item, Item]]:
    """Yields the baseline's item and the candidate's, for each that both scored under the same contract."""
    now = evidence.gate(gate)
    before = baseline.gate(gate)
    if now is None or before is None or now.score is None or before.score is None:
        return
    if evidence.contracts.get(gate) == baseline.contracts.get(gate):
        earlier = {item.id: item for item in before.items}
        yield from ((earlier[item.id], item) for item in now.items if item.id in earlier)


class _Span(NamedTuple):
    """The NLL of one range of a text in each record, in nats."""

    before: float
    now: float


def _paired_spans(before: Item, now: Item) -> list[_Span]:
    """Cuts the text where both tokenizers do, so that each span is the same characters in both records."""
    whole = [_Span(before.nats, now.nats)]
    if not (before.tokens and now.tokens):
        return whole
    nll_before = cumulative_nll(before.tokens, int(before.weight))
    nll_now = cumulative_nll(now.tokens, int(now.weight))
    offsets = sorted(nll_before.keys() & nll_now.keys())
    # Some servers leave a token's space out of their offsets, so the same offset is not the same text.
    if len(offsets) < 2 or abs(min(nll_before) - min(nll_now)) > _MAX_FIRST_TOKEN_CHARACTERS:
        return whole if before.weight == now.weight else []
    cuts = offsets[:1]
    for offset in offsets[1:]:
        if offset - cuts[-1] >= _SPAN_CHARACTERS or offset == offsets[-1]:
            cuts.append(offset)
    return [
        _Span(before=nll_before[end] - nll_before[start], now=nll_now[end] - nll_now[start])
        for start, end in pairwise(cuts)
    ]


def _rise(spans: Sequence[_Span], *, has_error: bool = True) -> Rise:
    """Returns the relative change of the summed NLL, with the standard error of a ratio estimator."""
    total = max(math.fsum(span.before for span in spans), 1e-9)
    fraction = math.fsum(span.now - span.before for span in spans) / total
    if not has_error or len(spans) < _MIN_SPANS:
        return Rise(fraction, None)
    squares = math.fsum((span.now - span.before * (1 + fraction)) ** 2 for span in spans)
    return Rise(fraction, math.sqrt(squares * len(spans) / (len(spans) - 1)) / total)


def _long_passage_parts(spans: Sequence[_Span]) -> dict[str, Rise]:
    """Returns the rise on each part. Damage at long range may begin anywhere, and a mean would hide it."""
    count = max(1, len(spans) // _SPANS_PER_PART)
    edges = [len(spans) * number // count for number in range(count + 1)]
    return {
        f"part {number} of {count} of the long passage": _rise(spans[start:end])
        for number, (start, end) in enumerate(pairwise(edges), start=1)
    }


# Gates of questions, which compare item by item.

_SMALL_GATES = ("arithmetic", "factual", "instruction", "strictJson", "tools", "degeneration")
_MIN_ITEMS_TO_FORGIVE_ONE = 6  # Rounding alone can flip an answer that a model is unsure of.


@dataclass(frozen=True)
class GateComparison:
    """One gate of a candidate beside the same gate of its baseline."""

    baseline: GateResult
    regression: str | None
    """Why this gate by itself is worse than the tolerances allow, if it is."""
    lost: tuple[str, ...] = ()
    """The items that were right and are wrong. `answer_regressions` judges those of all gates together."""
    gained: tuple[str, ...] = ()
    num_identical: int | None = None
    """How many answers are the same text."""
    num_graded: int = 0
    """How many items are either right or wrong, and not measurements."""


class Flips(NamedTuple):
    """Counts of items, over all gates."""

    lost: int
    gained: int
    graded: int


def compare_gate(
    candidate: GateResult, baseline: GateResult, tolerances: Tolerances
) -> GateComparison | None:
    """Returns None if the baseline has nothing to compare with."""
    if baseline.status == "measured":
        return GateComparison(baseline, _speed_regression(candidate, baseline, tolerances.speed))
    if baseline.score is None or (baseline.name == LONG_TEXT and candidate.status == "skipped"):
        return None
    if candidate.score is None:
        cause = f"it scored {baseline.score:.3g} before, and cannot be measured now: {candidate.detail}"
        return GateComparison(baseline, cause)
    if baseline.name in TEXT_GATES:  # `compare_texts` judges these.
        return GateComparison(baseline, None)
    regression = _score_regression(candidate.score, baseline.score, baseline, tolerances)
    if baseline.lower_is_better:
        return GateComparison(baseline, regression)
    earlier = {item.id: item for item in baseline.items}
    pairs = [(earlier[item.id], item) for item in candidate.items]
    return GateComparison(
        baseline,
        regression,
        lost=tuple(now.id for before, now in pairs if (before.value, now.value) == (1, 0)),
        gained=tuple(now.id for before, now in pairs if (before.value, now.value) == (0, 1)),
        num_identical=sum(before.output is not None and before.output == now.output for before, now in pairs),
        num_graded=sum({before.value, now.value} <= {0, 1} for before, now in pairs),
    )


def count_flips(gates: Mapping[str, GateComparison]) -> Flips:
    return Flips(
        lost=sum(len(gate.lost) for gate in gates.values()),
        gained=sum(len(gate.gained) for gate in gates.values()),
        graded=sum(gate.num_graded for gate in gates.values()),
    )


def answer_regressions(
    gates: Mapping[str, GateComparison], texts: Sequence[TextComparison], tolerances: Tolerances
) -> dict[str, str]:
    """Runs a sign test over the items of all gates, alone and then combined with the passages' test."""
    lost, gained, graded = count_flips(gates)
    net_loss = lost - gained
    if net_loss < 2 or net_loss <= tolerances.score_or_default * graded + 1e-9:
        return {}
    z_score = net_loss / math.sqrt(lost + gained)
    cause = f"of all {graded} items, {lost} went from right to wrong and {gained} from wrong to right"
    worst = max(gates, key=lambda name: len(gates[name].lost) - len(gates[name].gained))
    if z_score >= _Z_SIGNIFICANT_ANSWERS:
        return {worst: cause}
    if texts:
        text = texts[0]
        # A rise that is certain but slight, as from rounding to 8 bits, explains no lost answer.
        is_large = text.rise.fraction > tolerances.bits_per_byte / 4
        if is_large and (z_score + text.rise.z_score) / math.sqrt(2) >= _Z_SIGNIFICANT_COMBINED:
            return {worst: f"{cause}, while bits per byte rose by {text.rise} on {text.name}"}
    return {}


def _score_regression(now: float, before: float, gate: GateResult, tolerances: Tolerances) -> str | None:
    if gate.lower_is_better:
        if now <= before + abs(before) * tolerances.bits_per_byte + 1e-9:
            return None
        return f"it rose from {before:.4g} to {now:.4g}, by more than {100 * tolerances.bits_per_byte:g}%"
    allowed = tolerances.score_or_default
    count = len(gate.items)
    if tolerances.score is None and gate.name in _SMALL_GATES:
        # These are too few to test one by one. Alone, a gate fails only by losing half, and two at least.
        allowed = max(allowed, max(1, (count - 1) // 2) / count)
    elif tolerances.score is None and count >= _MIN_ITEMS_TO_FORGIVE_ONE:
        allowed = max(allowed, 1 / count)
    if now >= before - allowed - 1e-9:
        return None
    return f"it fell from {before:.3g} to {now:.3g}, by more than {allowed:.3g}"


def _speed_regression(candidate: GateResult, baseline: GateResult, tolerance: float | None) -> str | None:
    if tolerance is None:
        return None
    speeds = {item.id: item.value for item in candidate.items}
    if not speeds:
        return f"tolerances.speed is set, but no speed was measured: {candidate.detail}"
    for item in baseline.items:
        if item.id == ACCEPTANCE and item.id not in speeds:
            continue  # It is no speed, and a candidate that was timed without drafts has none.
        now = speeds.get(item.id, 0)
        if now < item.value * (1 - tolerance):
            return f"{item.id} fell from {item.value:.4g} to {now:.4g}, by more than {100 * tolerance:g}%"
    return None
