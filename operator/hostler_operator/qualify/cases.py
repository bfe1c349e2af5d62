# SPDX-License-Identifier: Apache-2.0
"""A question with checks on its answer: the form of the built-in questions and of users' own."""

import json
import re
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.schema import Schema

MAX_CASES = 2000
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_FENCE = re.compile(r"\A```\w*|```\Z")
_OURS = {"model", "messages", "stream", "n", "cache_salt"}


class Case(Schema):
    """It passes if every check that it has does. Checks see the answer trimmed, and without thinking."""

    id: str = Field(min_length=1, max_length=64, pattern=r"^[\w./:-]+$")
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = Field(default=None, min_length=1)
    max_tokens: int = Field(default=256, ge=1, le=2**17)
    think: bool = False
    request: dict[str, Any] = Field(default={})
    exact: str | None = None
    contains: str | None = Field(default=None, min_length=1)
    regex: str | None = None
    numeric: float | None = Field(default=None, allow_inf_nan=False)
    within: float = Field(default=0, ge=0)
    answer_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if all(
            each is None for each in (self.exact, self.contains, self.regex, self.numeric, self.answer_schema)
        ):
            raise ValueError("give a check: exact, contains, regex, numeric or schema")
        if taken := _OURS & self.request.keys():
            raise ValueError(f"request may not set {', '.join(sorted(taken))}")
        try:
            re.compile(self.regex or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"regex: {error}") from None
        if self.answer_schema is not None:
            _validator(self.answer_schema)
        return self

    def accepts(self, answer: str) -> bool:
        """A user's regex or schema can take for ever, so theirs go through `checker`."""
        return (
            (self.exact is None or answer == self.exact.strip())
            and (self.contains is None or self.contains in answer)
            and (self.regex is None or re.search(self.regex, answer) is not None)
            and (self.numeric is None or _ends_on(answer, self.numeric, self.within))
            and (self.answer_schema is None or _conforms(answer, self.answer_schema))
        )


def parse_cases(content: bytes | str, origin: str = "qualification.cases") -> list[Case]:
    cases: dict[str, Case] = {}
    lines = (content.encode() if isinstance(content, str) else content).splitlines()
    for number, line in enumerate(lines, start=1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            if not isinstance(fields := json.loads(text), dict):
                raise ValueError("a line must be one JSON object")
            json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()  # it must be fit to send
            case = Case.model_validate(fields | {"id": str(fields.get("id", len(cases) + 1))})
            if cases.setdefault(case.id, case) is not case:
                raise ValueError(f"the id {case.id} is taken")
            if len(cases) > MAX_CASES:
                raise ValueError(f"there may be at most {MAX_CASES} cases")
        except (ValueError, RecursionError) as error:
            raise HostlerError(Reason.INVALID_CONFIG, f"{origin}, line {number}: {_explain(error)}") from None
    if not cases:
        raise HostlerError(Reason.INVALID_CONFIG, f"{origin} holds no case. Write one JSON object a line.")
    return list(cases.values())


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON ({error.msg}, at column {error.colno}); write one whole object a line"
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8; save the file in that encoding"
    if not isinstance(error, ValidationError):
        return str(error)[:200]
    fault = error.errors()[0]
    message = (
        "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
    )
    return ": ".join([*map(str, fault["loc"][:1]), message])[:200]


def _ends_on(answer: str, expected: float, within: float) -> bool:
    numbers = _NUMBER.findall(answer)
    return bool(numbers) and abs(float(numbers[-1].replace(",", "")) - expected) <= within + 1e-9


def _validator(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"schema: {error.message}") from None
    return Draft202012Validator(schema, registry=Registry())  # an empty registry fetches no $ref


def _conforms(answer: str, schema: dict[str, Any]) -> bool:
    try:
        document = json.loads(_FENCE.sub("", answer))
    except ValueError:
        return False
    return bool(_validator(schema).is_valid(document))
