# SPDX-License-Identifier: Apache-2.0
"""Responses and Messages both write an answer as blocks, each opened, filled and closed in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hostler_engine.server.apis.choices import new_id
from hostler_engine.server.choice import Delta
from hostler_engine.server.generation import Generation
from hostler_engine.server.parsing.arguments import whole_arguments
from hostler_engine.server.parsing.scanner import Kind

Events = Iterator[dict[str, Any]]


@dataclass
class Block:
    index: int
    kind: Kind  # reasoning, content or call
    name: str  # of the tool that a call is to
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)  # a call's are its arguments
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_broken_call(self) -> bool:
        return self.kind == "call" and whole_arguments(self.text) is None


class BlocksFormat(ABC):
    def __init__(self, *, streams: bool) -> None:
        self.streams = streams
        self._blocks: list[Block] = []

    @abstractmethod
    def _begin(self, generation: Generation) -> Events: ...

    @abstractmethod
    def _open(self, block: Block) -> Events: ...

    @abstractmethod
    def _fill(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def _close(self, block: Block) -> Events: ...

    @abstractmethod
    def _summary(self, generation: Generation) -> dict[str, Any]:
        """The finished answer."""

    @abstractmethod
    def _encode(self, data: dict[str, Any]) -> bytes: ...

    def whole(self, generation: Generation) -> dict[str, Any]:
        for _ in self._advance(generation.choices[0].whole(), generation):
            pass
        return self._summary(generation)

    def events(self, delta: Delta, generation: Generation) -> bytes:
        return b"".join(map(self._encode, self._advance(delta, generation)))

    def _advance(self, delta: Delta, generation: Generation) -> Events:
        blocks = self._blocks
        if delta.first:
            yield from self._begin(generation)
        for kind, text in delta.parts:
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                if blocks:
                    yield from self._close(blocks[-1])
                blocks.append(Block(len(blocks), kind, text if kind == "call" else ""))
                yield from self._open(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                yield from self._fill(blocks[-1], text)
        if delta.finish and blocks:
            blocks[-1].cut_short = delta.finish == "length"
            yield from self._close(blocks[-1])
