# SPDX-License-Identifier: Apache-2.0
"""The shape of an answer: thinking first, then text and tool calls in any order."""

from typing import Literal

from hostler_engine.server.parsing.scanner import Kind, Parsing, Part, Scanner
from hostler_engine.server.parsing.syntaxes import Syntax, ToolSchemas

THINK_START = "<think>"
THINK_END = "</think>"

Thinking = Literal["off", "open", "optional"]  # the prompt has opened the section, or the model may


class OutputParser:
    """Drops the white space around markup, and nothing else."""

    def __init__(
        self, thinking: Thinking, syntax: Syntax | None, tools: ToolSchemas, *, one_call: bool
    ) -> None:
        self._scanner = Scanner()
        self._space: list[str] = []  # held, since markup may follow
        self._parser = self._answer(thinking, syntax, tools, one_call)
        self.in_call = False
        self.complete = False  # the one call that was allowed has been made

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        scanner = self._scanner
        scanner.text += text
        scanner.ended = last
        next(self._parser, None)
        parts, scanner.parts = scanner.parts, []
        return parts

    def _answer(
        self, thinking: Thinking, syntax: Syntax | None, tools: ToolSchemas, one_call: bool
    ) -> Parsing[None]:
        scanner = self._scanner
        if thinking != "off":
            self._space = [(yield from scanner.read_space())]
            if (yield from scanner.accept(THINK_START)) or thinking == "open":
                yield from self._skip_space()
                yield from scanner.stream_until(lambda text: self._prose("reasoning", text), THINK_END)
                yield from self._skip_space()
        if syntax is None:
            scanner.emit("content", "".join(self._space))
            yield from scanner.stream_until(lambda text: scanner.emit("content", text))
            return
        while (yield from scanner.stream_until(lambda text: self._prose("content", text), syntax.start)):
            self.in_call = True
            not_a_call = yield from syntax.parse(scanner, tools, one_call)
            self.in_call = False
            if not_a_call is not None:
                self._prose("content", syntax.start + not_a_call)
            elif one_call:
                self.complete = True
                return
            else:
                yield from self._skip_space()
        scanner.emit("content", "".join(self._space))

    def _skip_space(self) -> Parsing[None]:
        self._space = []
        yield from self._scanner.read_space()

    def _prose(self, kind: Kind, text: str) -> None:
        if words := text.rstrip():
            self._scanner.emit(kind, "".join([*self._space, words]))
            self._space = []
        self._space.append(text[len(words) :])
