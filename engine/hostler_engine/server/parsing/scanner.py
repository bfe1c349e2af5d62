# SPDX-License-Identifier: Apache-2.0
"""Lets a parser read a stream as if the whole text were there.

A parser is a generator that yields whenever it needs more text, so it cannot depend on how the text was cut.
"""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

from hostler_engine.server.text.detokenizer import first_match, held_back

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A `call` starts a tool call and holds its name. The other kinds continue where they left off."""

    kind: Kind
    text: str


def joined(parts: list[Part]) -> list[Part]:
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if not runs or runs[-1][0] != kind or kind == "call":
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(texts)) for kind, texts in runs]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet read
        self.ended = False
        self.parts: list[Part] = []

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def more(self) -> Parsing[bool]:
        """Waits for unread text. False at the end."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def stream_until(self, sink: Callable[[str], object], *markers: str) -> Parsing[str]:
        """Passes on the text before the first marker, and reads and returns that marker; '' at the end."""
        while (match := first_match(self.text, markers)) is None:
            sink(self.take(len(self.text) - (0 if self.ended else held_back(self.text, markers))))
            if self.ended:
                return ""
            yield
        sink(self.take(match[0]))
        return self.take(len(match[1]))

    def read_until(self, *markers: str) -> Parsing[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self.stream_until(pieces.append, *markers)
        return "".join(pieces), marker

    def read_space(self) -> Parsing[str]:
        space = ""
        while (yield from self.more()) and self.text[0].isspace():
            space += self.take(len(self.text) - len(self.text.lstrip()))
        return space

    def accept(self, marker: str) -> Parsing[bool]:
        """Reads the marker if it comes next."""
        while len(self.text) < len(marker) and marker.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(marker) and bool(self.take(len(marker)))
