# SPDX-License-Identifier: Apache-2.0
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler_engine.server.parsing.output import OutputParser
from hostler_engine.server.parsing.scanner import joined
from hostler_engine.server.parsing.syntaxes import SYNTAXES
from tests.support.chat_models import DSML

TOOLS = {
    "edit": {
        "$defs": {"Path": {"type": "string"}},
        "properties": {
            "text": {"type": "string"},
            "line": {"type": "integer"},
            "tags": {"type": "array"},
            "force": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "path": {"$ref": "#/$defs/Path"},
            "mode": {"enum": ["644", "755"]},
        },
    }
}


def raw(value):
    return value if isinstance(value, str) else json.dumps(value)


def hermes(calls):
    return "\n".join(
        f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls
    )


def glm(calls):
    def pairs(arguments):
        return "".join(f"<arg_key>{k}</arg_key><arg_value>{raw(v)}</arg_value>" for k, v in arguments.items())

    return "".join(f"<tool_call>{name}{pairs(arguments)}</tool_call>" for name, arguments in calls)


def qwen(calls):
    def pairs(arguments):
        return "".join(f"<parameter={k}>\n{raw(v)}\n</parameter>\n" for k, v in arguments.items())

    return "\n".join(f"<tool_call>\n<function={n}>\n{pairs(a)}</function>\n</tool_call>" for n, a in calls)


def deepseek(calls):
    def pairs(arguments):
        return "".join(
            f'<{DSML}parameter name="{k}" string="{raw(isinstance(v, str))}">{raw(v)}</{DSML}parameter>\n'
            for k, v in arguments.items()
        )

    invokes = "".join(f'<{DSML}invoke name="{n}">\n{pairs(a)}</{DSML}invoke>\n' for n, a in calls)
    return f"<{DSML}tool_calls>\n{invokes}</{DSML}tool_calls>"


WRITERS = {"Hermes": hermes, "GLM": glm, "Qwen": qwen, "DeepSeek": deepseek}


def parse(pieces, syntax=None, thinking="off", *, one_call=False, ends=True):
    parser = OutputParser(thinking, SYNTAXES.get(syntax), TOOLS, one_call=one_call)
    parts = [part for piece in pieces for part in parser.feed(piece)]
    return joined(parts + (parser.feed("", last=True) if ends else []))


def calls_of(parts):
    names = [text for kind, text in parts if kind == "call"]
    return list(zip(names, [json.loads(text) for kind, text in parts if kind == "arguments"], strict=True))


def cut(text, points):
    borders = sorted({0, len(text), *(point % (len(text) + 1) for point in points)})
    return [text[start:end] for start, end in itertools.pairwise(borders)]


awkward = st.lists(st.sampled_from([*'"\\{}<> \n\té😀a', "12", "true", "</tool_call>", "</think>"])).map(
    "".join
)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": awkward,
        "line": st.integers(-(10**9), 10**9),
        "tags": st.lists(awkward | st.dictionaries(awkward, st.none(), max_size=1), max_size=2),
        "force": st.booleans(),
        "note": st.sampled_from([None, "5", "words"]),
        "path": st.just("007"),
        "mode": st.just("644"),
    },
)
points = st.lists(st.integers(0, 10**4), max_size=40)


@pytest.mark.parametrize("syntax", WRITERS)
@settings(max_examples=40, deadline=None)
@given(st.lists(arguments, min_size=1, max_size=3), points)
def test_calls_survive_the_round_trip_however_the_text_is_cut(syntax, calls, points):
    calls = [("edit", arguments) for arguments in calls]
    text = f"I should edit.\n</think>\n\nOn it.\n\n{WRITERS[syntax](calls)}\n"
    parts = parse(cut(text, points), syntax, "open")
    assert parts[:2] == [("reasoning", "I should edit."), ("content", "On it.")]
    assert calls_of(parts) == calls
    assert len(parts) == 2 + 2 * len(calls)
    assert parts == parse(text, syntax, "open") == parse([text], syntax, "open")


@pytest.mark.parametrize("syntax", WRITERS)
@settings(max_examples=60, deadline=None)
@given(st.data(), st.sampled_from(["off", "open", "optional"]), st.booleans())
def test_damaged_markup_parses_the_same_however_it_is_cut(syntax, data, thinking, one_call):
    whole = (
        "<think>a</think> b " + WRITERS[syntax]([("edit", {"text": 'x"\\', "line": 1}), ("edit", {})]) + " c"
    )
    pieces = cut(whole, data.draw(points))
    kept = [piece * data.draw(st.sampled_from([1, 1, 1, 1, 0, 2])) for piece in pieces]
    text = "".join(kept)
    parts = parse(kept, syntax, thinking, one_call=one_call)
    assert (
        parts
        == parse([text], syntax, thinking, one_call=one_call)
        == parse(text, syntax, thinking, one_call=one_call)
    )


@pytest.mark.parametrize("syntax", WRITERS)
def test_a_string_argument_streams_before_it_ends(syntax):
    text = WRITERS[syntax]([("edit", {"text": "first half|second half"})])
    assert parse(text.split("|")[:1], syntax, ends=False) == [
        ("call", "edit"),
        ("arguments", '{"text": "first half'),
    ]


@pytest.mark.parametrize("syntax", WRITERS)
def test_a_call_that_was_cut_short_is_not_valid_json(syntax):
    text = WRITERS[syntax]([("edit", {"text": "rm -r /tmp|/mine"})])
    with pytest.raises(json.JSONDecodeError):
        calls_of(parse(text.split("|")[:1], syntax))


@pytest.mark.parametrize("syntax", WRITERS)
def test_only_the_first_call_counts_when_one_is_allowed(syntax):
    text = WRITERS[syntax]([("edit", {"line": 1}), ("edit", {"line": 2})])
    assert calls_of(parse(text, syntax, one_call=True)) == [("edit", {"line": 1})]


@pytest.mark.parametrize("syntax", WRITERS)
def test_talk_of_a_call_stays_text(syntax):
    talk = f"Calls open with {SYNTAXES[syntax].start} and then a name."
    assert parse(talk, syntax) == [("content", talk)]
    parts = parse(talk + WRITERS[syntax]([("edit", {})]), syntax)
    assert parts == [("content", talk), ("call", "edit"), ("arguments", "{}")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"arguments": {"line": 1}, "name": "edit"}', {"line": 1}),
        ('{"name": "edit"}', {}),
        ('{"name": "edit", "arguments": "{\\"line\\": 1}"}', {"line": 1}),
        ('{"name": "edit", "parameters": {"line": 1}}', {"line": 1}),
    ],
)
def test_hermes_variants(body, expected):
    assert calls_of(parse(f"<tool_call>{body}</tool_call>", "Hermes")) == [("edit", expected)]
    assert calls_of(parse(f"<tool_call>{body}", "Hermes")) == [("edit", expected)]


@pytest.mark.parametrize("body", ['{"name": 3}', '{"arguments": {}}', "{oops", '{"name": "two words"}'])
def test_a_hermes_call_with_no_name_is_text(body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse(text, "Hermes") == [("content", text)]


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [("force", "True", True), ("line", "soon", "soon"), ("line", "NaN", "NaN"), ("unknown", "[1]", [1])],
)
def test_values_that_stray_from_the_schema(key, written, expected):
    assert calls_of(parse(qwen([("edit", {key: written})]), "Qwen")) == [("edit", {key: expected})]


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("optional", "\n<think>\nhm\n</think>\n\nYes \n", [("reasoning", "hm"), ("content", "Yes \n")]),
        ("optional", " <thin ice>", [("content", " <thin ice>")]),
        ("optional", "Use <think> tags</think>", [("content", "Use <think> tags</think>")]),
        ("open", "never ends </t", [("reasoning", "never ends </t")]),
        ("open", "<think>twice</think>ok", [("reasoning", "twice"), ("content", "ok")]),
        ("open", "</think>ok", [("content", "ok")]),
        ("off", "<think>a</think>", [("content", "<think>a</think>")]),
    ],
)
def test_thinking(thinking, text, expected):
    assert parse(text, None, thinking) == parse([text], None, thinking) == expected
