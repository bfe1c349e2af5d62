# SPDX-License-Identifier: Apache-2.0
"""How tools, calls and results reach a prompt: through the template where it has a way, and else as text."""

import hashlib
import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from hostler_engine.server.chat_formats.conversation import (
    Render,
    ShapeProbe,
    Turn,
    split_opening,
    tool_call,
)
from hostler_engine.server.chat_formats.json_text import to_json
from hostler_engine.server.chat_formats.syntaxes.base import Call, ToolSyntax
from hostler_engine.server.chat_formats.syntaxes.json_calls import NumberedSyntax
from hostler_engine.server.chat_formats.syntaxes.registry import HERMES, PROBE_CALL

PROBED_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_CALL.name,
        "description": "",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string", "description": ""} for key in PROBE_CALL.arguments},
        },
    },
}

_TOOLS_PROMPT = """You can call these functions:
{tools}

To call one, write its name and its arguments like this, and wait for the result:
{example}"""
_EXAMPLE_CALL = Call("the function's name", {"a parameter": "its value"})
_SHORT_ID_LENGTH = 9  # Mistral's templates take no other.
_SPLICE_MARK = secrets.token_hex(16)  # No text can spell it, and it never leaves the server.


def call_probe(call_id: str = "probed001", content: str | None = "", arguments: Any = None) -> list[Turn]:
    """Returns a conversation in which `PROBE_CALL` is made and answered."""
    call = tool_call(call_id, PROBE_CALL.name, arguments or PROBE_CALL.arguments)
    return [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "Done", "tool_call_id": call_id},
    ]


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    """What a template does with tools. With the defaults it does nothing, and all goes as text."""

    syntax: ToolSyntax = HERMES
    lists_tools: bool = False
    renders_results: bool = False
    renders_calls: bool = False
    renders_parallel_calls: bool = True
    renders_text_with_calls: bool = True
    takes_calls_as_text: bool = True
    """A result may follow an assistant's turn that has its calls in its content."""
    needs_short_ids: bool = False

    @classmethod
    def probe(cls, render: Render, syntax: ToolSyntax, *, lists_tools: bool) -> Self:
        """A template that shows a call, but loses part of it or of its result, is left for the gates."""
        as_text = cls(syntax=syntax, lists_tools=lists_tools, renders_results=True)
        text_probe = ShapeProbe(lambda turns: render(as_text.adapt(turns)))
        takes_calls_as_text = text_probe.keeps("user call tool call tool assistant user")
        prompt = render(_with_own_ids(call_probe(), syntax)) or ""
        if not lists_tools or PROBE_CALL.name not in prompt.rpartition("Hello")[2]:
            return replace(as_text, renders_results=takes_calls_as_text)
        probe = ShapeProbe(render)
        is_sound = probe.keeps("user call tool")
        return replace(
            as_text,
            renders_calls=True,
            renders_parallel_calls=not is_sound or probe.keeps("user calls tool tool"),
            renders_text_with_calls=not is_sound or probe.keeps("user talking_call tool"),
            takes_calls_as_text=takes_calls_as_text,
            needs_short_ids=render(call_probe(call_id="call_" + "0" * 32)) is None,
        )

    def with_tools_prompt(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        """Ends the system prompt with the tools and the way to call them."""
        listed = "\n".join(to_json(tool["function"]) for tool in tools)
        prompt = _TOOLS_PROMPT.format(tools=listed, example=self.syntax.write([_EXAMPLE_CALL]))
        opening, rest = split_opening(turns)
        return [*opening, {"role": "system", "content": prompt}, *rest]

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """Returns the turns with the calls and results that the template cannot show written as text."""
        adapted: list[Turn] = []
        for are_results, run in itertools.groupby(
            _with_own_ids(turns, self.syntax), lambda turn: turn["role"] == "tool"
        ):
            if are_results and not self.renders_results:
                results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
                adapted.append({"role": "user", "content": "\n".join(results)})
            else:
                adapted += (
                    self._with_calls_as_text(turn) if self._needs_text(turn) else turn for turn in run
                )
        return list(map(_with_short_ids, adapted)) if self.needs_short_ids else adapted

    def render(self, turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
        """Renders adapted turns. Text that the template drops from a turn of calls is put before them."""
        if self.renders_text_with_calls:
            return render(turns)
        texts: dict[str, str] = {}
        marked = []
        for turn in turns:
            if turn["content"] and "tool_calls" in turn:
                mark = f"{_SPLICE_MARK}{len(texts)}{_SPLICE_MARK}"
                texts[str(len(texts))] = turn["content"]
                first, *others = turn["tool_calls"]
                function = first["function"]
                first = tool_call(first["id"], mark + function["name"], function["arguments"])
                marked.append(turn | {"content": "", "tool_calls": [first, *others]})
            else:
                marked.append(turn)
        split = render(marked).split(_SPLICE_MARK)
        pieces = split[::2]
        for index, number in enumerate(split[1::2]):
            text = texts.pop(number, "")  # Gemma 4's template names the call again in its result.
            before, start, after = pieces[index].rpartition(self.syntax.start)
            pieces[index] = before + text + start + after if start else after + text
        return "".join(pieces)

    def _needs_text(self, turn: Turn) -> bool:
        if "tool_calls" not in turn:
            return False
        loses_calls = len(turn["tool_calls"]) > 1 and not self.renders_parallel_calls
        loses_text = bool(turn["content"]) and not self.renders_text_with_calls
        return not self.renders_calls or (self.takes_calls_as_text and (loses_calls or loses_text))

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        written = self.syntax.write([Call(**call["function"]) for call in turn["tool_calls"]])
        fields = {key: value for key, value in turn.items() if key != "tool_calls"}
        return fields | {"content": "\n".join(filter(None, [turn["content"], written]))}


def _with_own_ids(turns: list[Turn], syntax: ToolSyntax) -> list[Turn]:
    """Gives calls and results the ids that the model writes, if a prompt has no other place for a name."""
    if not isinstance(syntax, NumberedSyntax):
        return turns
    numbers = itertools.count()
    ids: dict[str, str] = {}
    renamed = list(turns)
    for index, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            ids = {call["id"]: syntax.call_id(call["function"]["name"], next(numbers)) for call in calls}
            renamed[index] = turn | {"tool_calls": [call | {"id": ids[call["id"]]} for call in calls]}
        elif turn["role"] == "tool":
            renamed[index] = turn | {"tool_call_id": ids[turn["tool_call_id"]]}
    return renamed


def _with_short_ids(turn: Turn) -> Turn:
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short_id(turn["tool_call_id"])}
    return turn


def _short_id(call_id: str) -> str:
    if len(call_id) == _SHORT_ID_LENGTH and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
