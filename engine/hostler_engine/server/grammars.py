# SPDX-License-Identifier: Apache-2.0
"""Structured output, as llguidance grammars in its Lark dialect. The core turns them into masks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from hostler_engine.protocol.messages import Grammar
from hostler_engine.server.errors import invalid
from hostler_engine.server.job import AskedGrammar
from hostler_engine.server.json_bounds import check_depth
from hostler_engine.server.limits import MAX_GRAMMAR_BYTES
from hostler_engine.server.parsing import hermes
from hostler_engine.server.parsing.output import THINK_END, THINK_START, Thinking
from hostler_engine.server.text.tokenizer import Tokenizer

# One space at most, and only after a separator: with free white space, models pad until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forced text would be tokenized, and where it spells a special token, that token breaks the grammar.
_OPTIONS = '%llguidance {"no_forcing": true}'


class GrammarBuilder:
    """Each `allow_` call adds one form that the answer may take."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._forms: list[str] = []
        self._params: list[str] = []  # the request's fields that the forms came from

    def allow_json(self, schema: Any, param: str) -> None:
        self._allow(self._json(schema, param, lenient=False), param)

    def allow_regex(self, pattern: str, param: str) -> None:
        _check_size(pattern, [param])
        self._allow(f"/{regex_to_lark(pattern, 'dw')}/", param)

    def allow_one_of(self, choices: Sequence[str], param: str) -> None:
        # As one terminal, since the parser takes only 2,000 alternatives.
        self._rules.append(f"CHOICE: {' | '.join(map(_literal, choices))}")
        self._allow("CHOICE", param)

    def allow_calls(self, tools: Mapping[str, tuple[dict[str, Any], bool]], *, several: bool) -> None:
        """Takes each tool's parameters, and whether it is strict. The calls are in Hermes's syntax."""
        bodies = [
            f"{_literal(head)} {self._json(_as_arguments(schema), 'tools', lenient=not strict)}"
            for name, (schema, strict) in tools.items()
            for head in [f'\n{{"name": {_literal(name)}, "arguments": ']
        ]
        call = self._rule(
            f'{self._marker(hermes.START)} ({" | ".join(bodies)}) "}}\\n" {self._marker(hermes.END)}'
        )
        self._allow(f'{call} ("\\n" {call})*' if several else call, "tools")

    def build(self, thinking: Thinking) -> AskedGrammar | None:
        if not self._forms:
            return None
        if self._tokenizer.for_grammars is None:
            raise invalid(self._params[0], "This model's tokenizer does not support structured output.")
        answer = self._rule(" | ".join(self._forms))
        end = self._special(THINK_END)
        after: tuple[int, ...] = ()
        if thinking == "off":
            start = answer
        elif thinking == "open" and end is not None:  # no mask is due while it thinks
            start, after = f"/\\n{{1,2}}/? {answer}", (end,)
        else:
            if end is None:
                self._rules.append(f"thought[lazy]: /(?s:.*)/ {_literal(THINK_END)}")
            else:
                self._rules.append(f"thought: /(?s:.*)/ <[{end}]>")
            thought = "thought /\\n{1,2}/?"
            start = (
                f"{thought} {answer}"
                if thinking == "open"
                else f"({self._marker(THINK_START)} {thought})? {answer}"
            )

        lark = "\n".join([_OPTIONS, f"start: {start}", *self._rules])
        _check_size(lark, self._params)
        return AskedGrammar(Grammar(LLMatcher.grammar_from_lark(lark), after), self._params)

    def _allow(self, form: str, param: str) -> None:
        self._forms.append(self._rule(form))
        self._params.append(param)

    def _rule(self, body: str) -> str:
        self._rules.append(f"rule_{len(self._rules)}: {body}")
        return f"rule_{len(self._rules) - 1}"

    def _json(self, schema: Any, param: str, *, lenient: bool) -> str:
        if not isinstance(schema, dict):
            raise invalid(param, f"{param} must hold a JSON schema, as an object.")
        check_depth(schema, param)
        styled = schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}}
        return self._rule(f"%json {json.dumps(styled, ensure_ascii=False)}")

    def _special(self, text: str) -> int | None:
        token, vocabulary = self._tokenizer.token_id(text), self._tokenizer.for_grammars
        return token if token is not None and vocabulary and vocabulary.is_special_token(token) else None

    def _marker(self, text: str) -> str:
        """A string in a grammar never matches a special token, so such a token is named by its id."""
        token = self._special(text)
        return _literal(text) if token is None else f"<[{token}]>"


def _check_size(text: str, params: Sequence[str]) -> None:
    if len(text.encode()) > MAX_GRAMMAR_BYTES:
        cause = f"{' or '.join(params)} makes a grammar of over {MAX_GRAMMAR_BYTES // 2**20} MiB."
        raise invalid(params[0], cause)


def _as_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """An object, with no keys but the declared ones unless the schema may bring in others."""
    opens = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"} & schema.keys()
    required, declared = schema.get("required", []), schema.get("properties", {})
    plain = isinstance(required, list) and isinstance(declared, dict) and not opens
    closed = plain and all(isinstance(key, str) and key in declared for key in required)
    return {"additionalProperties": not closed} | schema | {"type": "object"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
