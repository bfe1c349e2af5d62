# SPDX-License-Identifier: Apache-2.0
import gzip
import json

import pytest

from hostler_api.errors import HostlerError
from hostler_api.qualification_settings import QualificationSettings
from hostler_operator.qualify.evidence import Contract, Evidence, GateResult, Item, mean
from hostler_operator.qualify.gates.texts import CHATS
from hostler_operator.qualify.report import format_report
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.verdict import judge

CONTRACT = Contract(dataset="a", method={})


def scores(values, name="cases", **fields):
    items = [Item(id=str(number), value=value) for number, value in enumerate(values)]
    return GateResult(name=name, status="scored", items=items, score=mean(items), **fields)


def bits(value):
    return scores([value], "bitsPerByte", lower_is_better=True)


def speeds(short, long, decode, **more):
    values = {"prefill-512": short, "prefill-3072": long, "decode-c1": decode, "decode-c4": 999}
    items = [Item(id=name, value=value) for name, value in (values | more).items()]
    return GateResult(name="performance", status="measured", items=items)


def record(*gates, **fields):
    names = [gate.name for gate in gates]
    whole = {"contracts": dict.fromkeys(names, CONTRACT), "planned": names, "gates": list(gates)}
    return Evidence(started="today", **whole | fields)


def verdict(now, before=None, **settings):
    now, before = (record(each) if isinstance(each, GateResult) else each for each in (now, before))
    return judge(now, before, QualificationSettings.model_validate(settings))


SKIPPED = GateResult(name="cases", status="skipped", detail="no chat")
ALIASES = GateResult(name="aliases", status="passed")
TEXT = ("bitsPerByte", "factual")


@pytest.mark.parametrize(
    ("now", "before", "settings", "outcome"),
    [
        (scores([1] * 7 + [0]), scores([1] * 8), {}, "Pass"),
        (scores([1] * 6 + [0] * 2), scores([1] * 8), {}, "Fail"),
        (scores([1] * 7 + [0]), scores([1] * 8), {"tolerances": {"score": 0}}, "Fail"),
        (scores([1, 1, 0]), scores([1, 1, 1]), {}, "Fail"),
        (scores([1] * 98 + [0] * 2), scores([1] * 100), {}, "Pass"),
        (scores([1] * 97 + [0] * 3), scores([1] * 100), {}, "Fail"),
        (bits(1.01), bits(1), {}, "Pass"),
        (bits(1.015), bits(1), {}, "Fail"),
        (bits(1.04), bits(1), {"tolerances": {"bitsPerByte": 0.05}}, "Pass"),
        (bits(4), None, {}, "Fail"),
        (bits(4), bits(4), {}, "Fail"),
        (record(bits(4), scores([0] * 8, "factual")), None, {"ceilings": {"bitsPerByte": 9}}, "Pass"),
        (record(bits(1), scores([0] * 8, "factual")), None, {"ceilings": {"bitsPerByte": 9}}, "Fail"),
        (record(*(SKIPPED.model_copy(update={"name": name}) for name in TEXT), ALIASES), None, {}, "Fail"),
        (bits(0.5), bits(1), {}, "Pass"),
        (SKIPPED, scores([1]), {}, "Fail"),
        (scores([0]), SKIPPED, {}, "NotComparable"),
        (scores([1]), None, {}, "NotComparable"),
        (record(scores([0]), ALIASES), record(SKIPPED), {}, "Pass"),
        (speeds(1, 1, 1), speeds(9, 9, 9), {}, "NotComparable"),
        (record(speeds(1, 1, 1), ALIASES), speeds(9, 9, 9), {}, "Pass"),
        (speeds(9, 9, 7), speeds(9, 9, 9), {"tolerances": {"speed": 0.2}}, "Fail"),
        (speeds(9, 9, 8), speeds(9, 9, 9), {"tolerances": {"speed": 0.2}}, "Pass"),
        (speeds(9, 9, 9), speeds(9, 9, 9, acceptance=2), {"tolerances": {"speed": 0.2}}, "Pass"),
        (
            speeds(9, 9, 9, acceptance=1),
            speeds(9, 9, 9, acceptance=2),
            {"tolerances": {"speed": 0.2}},
            "Fail",
        ),
        (scores([1, 0]), None, {"floors": {"cases": 0.5}}, "Pass"),
        (scores([1, 0]), scores([1, 0]), {"floors": {"cases": 0.6}}, "Fail"),
        (SKIPPED, None, {"floors": {"cases": 0}}, "Fail"),
        (scores([1]), None, {"floors": {"needles": 1}}, "Fail"),
        (bits(2), None, {"ceilings": {"bitsPerByte": 1.5}}, "Fail"),
        (
            speeds(1, 9, 5),
            None,
            {"floors": {"prefillTokensPerSecond": 9, "decodeTokensPerSecond": 5}},
            "Pass",
        ),
        (speeds(1, 9, 5), None, {"floors": {"decodeTokensPerSecond": 6}}, "Fail"),
        (speeds(1, 9, 5), None, {"floors": {"acceptanceLength": 2}}, "Fail"),
    ],
)
def test_outcomes(now, before, settings, outcome):
    assert verdict(now, before, **settings).outcome == outcome


def test_every_floor_names_a_gate_that_a_suite_can_have():
    settings = QualificationSettings.model_validate({"needles": {"tokens": [256]}})
    gates = Suite(settings, '{"prompt": "?", "exact": "a"}').contracts
    unmatched = settings.floors.model_dump().keys() - gates.keys()
    assert unmatched == {"prefillTokensPerSecond", "decodeTokensPerSecond", "acceptanceLength"}


def test_flips_are_reported_both_ways_and_not_judged():
    found = verdict(scores([0, 1, 1]), scores([1, 0, 1]))
    assert (found.outcome, found.comparisons["cases"].lost, found.comparisons["cases"].gained) == (
        "Pass",
        ("0",),
        ("1",),
    )


def test_the_message_names_the_first_gate_with_its_numbers_or_says_that_nothing_judged_a_score():
    found = verdict(record(bits(1.21), scores([0])), record(bits(1.1), scores([1])))
    assert found.gate == "bitsPerByte"
    assert found.message == (
        "The bitsPerByte gate failed: bits per byte rose by +10.00% on the passages, which is over"
        " tolerances.bitsPerByte, 1%. Also failed: cases."
    )
    assert "no baseline or bound to meet: cases" in verdict(record(scores([0]), ALIASES)).message


ONE = scores([1, 1])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (record(ONE, contracts={"cases": Contract(dataset="b", method={})}), "other questions"),
        (record(ONE, contracts={"cases": Contract(dataset="a", method={"tokens": 9})}), "another way"),
        (record(scores([1, 1, 1])), "other items"),
        (record(ONE, planned=["cases", "audit"]), "unfinished"),
        (record(ONE, gates=[ONE, ONE]), "not the ones that it planned"),
        (record(ONE.model_copy(update={"score": 0.5})), "not the mean"),
        (record(ONE.model_copy(update={"score": None})), "lacks its score"),
        (record(ONE.model_copy(update={"items": ONE.items[:1] * 2})), "repeats an item"),
    ],
)
def test_records_that_differ_in_contract_or_disagree_with_themselves_do_not_compare(other, words):
    for found in (verdict(record(ONE), other), verdict(other, record(ONE))):
        assert found.outcome == "NotComparable" and words in found.message


def test_a_baseline_serves_for_the_gates_that_it_has():
    assert verdict(record(ONE, bits(1)), record(ONE)).outcome == "Pass"
    assert verdict(record(scores([1, 0]), bits(1)), record(ONE)).outcome == "Fail"
    assert "only the baseline has the bitsPerByte gate" in verdict(record(ONE), record(ONE, bits(1))).message


def test_a_failed_gate_fails_whatever_the_baseline():
    assert verdict(GateResult(name="auth", status="failed"), record(ONE)).outcome == "Fail"


def test_a_canary_is_judged_on_its_own_gates_alone():
    whole = record(bits(1), ONE)
    for value, outcome in ((1, "Pass"), (2, "Fail")):
        canary = record(bits(value), contracts=whole.contracts)
        assert verdict(canary, whole, floors={"cases": 1}).outcome == outcome


def test_the_suite_changes_with_what_is_asked_and_not_with_the_bounds():
    def digest(cases=None, **settings):
        return Suite(QualificationSettings.model_validate(settings), cases).digest

    assert digest() == digest(floors={"arithmetic": 1}, tolerances={"score": 0}, requestTimeout="1m")
    others = [
        digest(needles={"tokens": [300]}),
        digest(performance="Full"),
        digest('{"prompt": "a", "exact": "b"}'),
    ]
    assert len({digest(), digest(needles={"tokens": [301]}), *others}) == 5


def test_a_record_reads_back_compressed_or_not():
    evidence = record(ONE, bits(1.25))
    assert Evidence.parse(evidence.to_bytes()) == Evidence.parse("\ufeff" + evidence.to_json()) == evidence


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"{}", b"\xff", b"\x1f\x8bno", gzip.compress(b"{}", mtime=0)[:-9], b"[" * 10**5],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_no_record_is_refused_by_name(content):
    with pytest.raises(HostlerError, match=r"old\.json is not a record"):
        Evidence.parse(content, "old.json")


def test_a_record_of_a_later_format_is_refused():
    later = json.loads(record(ONE).to_json()) | {"version": 2}
    with pytest.raises(HostlerError, match="its version is 2, and this Hostler reads 1"):
        Evidence.parse(json.dumps(later))


def test_a_models_words_stay_text_in_a_terminal_and_in_markdown():
    item = Item(id="1", value=0, excerpt="| <img src=x> [a](b)\n\x1b[2J")
    evidence = record(GateResult(name="cases", status="scored", items=[item], score=0))
    found = verdict(evidence, floors={"cases": 1})
    assert "\x1b" not in format_report(evidence, found)
    assert r"\| \<img src=x\> \[a\](b)" in format_report(evidence, found, markdown=True)


def test_a_model_whose_chats_were_not_scored_is_refused_with_the_settings_that_admit_it():
    evidence = record(bits(3), scores([1] * 8, "factual"))
    refused = verdict(evidence, None)
    assert refused.outcome == "Fail" and "raise that ceiling and set floors.factual" in refused.message
    settings = {"ceilings": {"bitsPerByte": 3.2}, "floors": {"factual": 0.75}}
    assert verdict(evidence, None, **settings).outcome == "Pass"
    assert verdict(record(bits(3), scores([0] * 8, "factual")), None, **settings).outcome == "Fail"


def chat_model(*others, in_chat=0.8, right=6):
    """Its plain text has a perplexity of about 10,000."""
    items = [Item(id="history", value=3, weight=9000), *(Item(id=name, value=in_chat) for name in CHATS)]
    passages = GateResult(name="passages", status="scored", items=items, score=mean(items))
    return record(bits(3), passages, scores([1] * right + [0] * (8 - right), "factual"), *others)


@pytest.mark.parametrize(
    ("evidence", "settings", "failures"),
    [
        (chat_model(), {}, []),
        (chat_model(in_chat=2.1), {}, ["bitsPerByte"]),
        (chat_model(right=5), {}, ["bitsPerByte"]),
        (chat_model(), {"ceilings": {"bitsPerByte": 2}}, ["bitsPerByte"]),
        (chat_model(scores([0] * 6, "degeneration")), {}, ["degeneration"]),
    ],
    ids=["sound", "broken in chat too", "wrong answers", "the user's ceiling", "another default"],
)
def test_a_model_that_only_chats_is_judged_in_chat(evidence, settings, failures):
    found = verdict(evidence, None, **settings)
    assert (found.outcome, list(found.failures)) == ("Fail" if failures else "Pass", failures)
