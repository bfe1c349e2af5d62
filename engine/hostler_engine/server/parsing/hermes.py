# SPDX-License-Identifier: Apache-2.0
"""`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`"""

import json
import re

from hostler_engine.server.parsing.arguments import TOOL_NAME, ToolSchemas, strict_json
from hostler_engine.server.parsing.scanner import Parsing, Scanner

START = "<tool_call>"
END = "</tool_call>"

_HEAD = re.compile(
    rf'\s*\{{\s*"name"\s*:\s*"({TOOL_NAME.pattern})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{{'
)


def parse(scanner: Scanner, tools: ToolSchemas, one_call: bool) -> Parsing[str | None]:
    read = yield from scanner.read_space()
    if not (yield from scanner.accept("{")):
        return read
    text, marker = yield from scanner.read_until("{", END)
    read += "{" + text + marker
    if head := _HEAD.fullmatch(read):
        scanner.emit("call", head[1])
        if (yield from _stream_object(scanner)):
            yield from scanner.read_until(END)
        return None

    # Another order of keys, or no arguments: the call can only be told once it is whole.
    if marker == "{":
        read += "".join((yield from scanner.read_until(END)))
    try:
        call = strict_json(read.removesuffix(END))
        name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
    except (ValueError, KeyError):
        return read
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        return read
    scanner.emit("call", name)
    scanner.emit(
        "arguments", arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )
    return None


def _stream_object(scanner: Scanner) -> Parsing[bool]:
    """Passes on a JSON object whose brace has been read. Returns whether it closed before the call did."""

    def emit(text: str) -> None:
        scanner.emit("arguments", text)

    emit("{")
    depth = 1
    while depth:
        marker = yield from scanner.stream_until(emit, "{", "}", '"', END)
        if marker in ("", END):
            return False
        emit(marker)
        depth += (marker == "{") - (marker == "}")
        if marker == '"':
            while (marker := (yield from scanner.stream_until(emit, '"', "\\"))) == "\\":
                yield from scanner.more()
                emit(marker + scanner.take(1))
            emit(marker)
    return True
