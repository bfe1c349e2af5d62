# SPDX-License-Identifier: Apache-2.0
"""Questions with checked answers: arithmetic, facts, instructions, and the user's own."""

import json
from collections.abc import Sequence
from functools import partial

from hostler_operator.qualify.cases import Case
from hostler_operator.qualify.checker import check_apart
from hostler_operator.qualify.gates.gate import Gate, Outcome, graded, scored
from hostler_operator.qualify.server import UnsupportedError
from hostler_operator.qualify.session import CHAT, THINKING_TOKENS, Session, each, user

_TOKENS = 24
_SUMS = {
    "2 + 3": 5,
    "9 - 4": 5,
    "6 * 7": 42,
    "12 + 15": 27,
    "81 / 9": 9,
    "13 * 12": 156,
    "347 + 285": 632,
    "1000 - 263": 737,
}
_FACTS = {
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
    "Which planet is known as the red planet?": "mars",
    "Which is the largest ocean?": "pacific",
    "Who wrote Hamlet?": "shakespeare",
    "What is the chemical symbol for gold?": "au",
    "On which continent is Kenya?": "africa",
    "Which language is spoken in Brazil?": "portuguese",
}
_INSTRUCTIONS = {
    "Reply with only the word ready.": r"(?i)^\W*ready\W*$",
    "Write the word engine in capital letters, and nothing else.": r"^\W*ENGINE\W*$",
    "Is ice cold? Reply with only yes or no.": r"(?i)^\W*yes\W*$",
    "Can a stone sing? Start your answer with yes or no.": r"(?i)^\W*no\b",
    "Repeat this exactly: the kettle is on": r"(?i)the kettle is on",
    "Count from 1 to 5 in digits, separated by commas.": r"1, ?2, ?3, ?4, ?5",
    "Give the opposite of hot, in one word.": r"(?i)^\W*cold\W*$",
    "Write the days Monday and Friday in alphabetical order.": r"(?s)Friday.*Monday",
}


async def _ask(cases: Sequence[Case], session: Session, *, trusted: bool) -> Outcome:
    refusals: dict[str, UnsupportedError] = {}

    async def answer(case: Case) -> str:
        fields = session.chat_body(
            case.messages or user(case.prompt or ""), case.max_tokens, think=case.think
        )
        try:
            return (await session.send(CHAT, fields | case.request)).answer
        except UnsupportedError as error:  # one case may be too long for this revision, and the rest not
            refusals[case.id] = error
            return ""

    at_once = session.room_for(max(map(_most_tokens, cases)))
    answers = await each(answer, cases, at_once)
    if len(refusals) == len(cases):
        raise refusals[cases[0].id]
    results = list(map(Case.accepts, cases, answers)) if trusted else await check_apart(cases, answers)
    items = []
    for case, text, result in zip(cases, answers, results, strict=True):
        why = str(refusals.get(case.id) or (result if isinstance(result, str) else ""))
        items.append(graded(session, case.id, text, right=result is True and not why, why=why))
    notes = [f"the server refused {len(refusals)}"] if refusals else []
    if unchecked := [item for item, result in zip(items, results, strict=True) if isinstance(result, str)]:
        notes.append(
            f"{len(unchecked)} could not be checked, first #{unchecked[0].id} {unchecked[0].excerpt}"
        )
    return scored(items, "; ".join(notes))


def _most_tokens(case: Case) -> int:
    """A token has at least one byte, and a template adds a few dozen."""
    size = len(
        json.dumps([case.prompt, case.messages, case.request], ensure_ascii=False).encode(errors="replace")
    )
    return size + 64 + case.max_tokens + THINKING_TOKENS * case.think


def _gate(name: str, cases: Sequence[Case], *, trusted: bool = True) -> Gate:
    dataset = [case.model_dump(exclude_defaults=True) for case in cases]
    return Gate(name, partial(_ask, cases, trusted=trusted), dataset, {"items": len(cases)})


def own_cases(cases: Sequence[Case]) -> Gate:
    return _gate("cases", cases, trusted=False)


def _built_in(name: str, questions: Sequence[dict[str, object]]) -> Gate:
    numbered = enumerate(questions, start=1)
    return _gate(
        name, [Case.model_validate({"id": str(n), "maxTokens": _TOKENS} | each) for n, each in numbered]
    )


ARITHMETIC = _built_in(
    "arithmetic",
    [{"prompt": f"What is {sum_}? Give only the number.", "numeric": value} for sum_, value in _SUMS.items()],
)
FACTUAL = _built_in(
    "factual", [{"prompt": f"{text} Be brief.", "regex": rf"(?i)\b{word}\b"} for text, word in _FACTS.items()]
)
INSTRUCTION = _built_in(
    "instruction", [{"prompt": text, "regex": regex} for text, regex in _INSTRUCTIONS.items()]
)
