# SPDX-License-Identifier: Apache-2.0
import json

import pytest

from hostler_api.errors import HostlerError
from hostler_operator.qualify.cases import parse_cases
from tests.support.fake_openai import FakeOpenAI


def lines(*cases):
    return "\n".join(json.dumps({"prompt": "?"} | case) for case in cases)


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ({"exact": "Paris"}, "Paris", "Paris."),
        ({"contains": "Paris"}, "It is Paris.", "It is paris."),
        ({"regex": r"^\d{3}$"}, "391", "3910"),
        ({"numeric": 1200}, "30 x 40 = 1,200.", "1200 is 30 x 40"),
        ({"numeric": -4}, "It is -4", "9-4"),
        ({"numeric": 0}, "0.0", "none"),
        ({"numeric": 3.14, "within": 0.01}, "about 3.1416", "about 3.2"),
        ({"schema": {"required": ["a"]}}, '```json\n{"a": 1}\n```', '{"b": 1}'),
        ({"schema": {}}, "1", "one"),
        ({"contains": "a", "regex": "b"}, "ab", "a"),
    ],
)
def test_checks(check, right, wrong):
    (case,) = parse_cases(lines(check))
    assert (case.accepts(right), case.accepts(wrong)) == (True, False)


def test_a_file_as_windows_saves_it_is_the_same_cases():
    clean = lines({"exact": "a"}, {"exact": "b", "id": 7})
    saved = b"\xef\xbb\xbf" + clean.replace("\n", "\r\n\r\n").encode() + b"\r\n"
    assert parse_cases(saved) == parse_cases(clean)
    assert [case.id for case in parse_cases(saved)] == ["1", "7"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no case"),
        (lines({"exact": "a"}) + "\n{", "line 2: not JSON"),
        ("[]", "one JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (lines({}), "give a check"),
        (lines({"exact": "a", "contain": "a"}), "contain: unknown field"),
        (lines({"exact": "a", "messages": [{}]}), "either prompt or messages"),
        (lines({"regex": "("}), "regex: missing"),
        (lines({"schema": {"type": "text"}}), "schema: "),
        (lines({"exact": "a", "request": {"stream": True}}), "may not set stream"),
        (lines({"exact": "\ud800"}), "line 1: "),
        (lines({"exact": "a", "request": {"top_p": float("nan")}}), "line 1: "),
        (lines({"exact": "a", "id": "x"}, {"exact": "a", "id": "x"}), "line 2: the id x is taken"),
        (lines(*[{"exact": "a"}] * 2001), "at most 2000"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_line_is_named(content, words):
    with pytest.raises(HostlerError, match=words):
        parse_cases(content)


def test_a_runaway_check_a_remote_schema_or_a_refusal_fails_its_own_case():
    with FakeOpenAI() as server:
        server.answers = {"?": "1" * 40, "thought": "<think>2</think> 1"}
        server.intercept = lambda path, body: (400, "too long") if "long" in str(body) else None
        cases = lines(
            {"regex": "^(1+)+2"},
            {"schema": {"$ref": f"{server.url}/schema"}},
            {"prompt": "long", "regex": ""},
            {"prompt": "thought", "exact": "1", "request": {"seed": 5}},
        )
        result = server.qualify("cases", cases=cases).gate("cases")
        items = result.items
        assert "/schema" not in dict(server.requests)
        assert any(body.get("seed") == 5 for _, body in server.requests if body)
    assert [item.value for item in items] == [0, 0, 0, 1]
    assert "2 could not be checked" in result.detail
    assert "took over 1 s" in items[0].excerpt and "too long" in items[2].excerpt
