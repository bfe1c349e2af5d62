# SPDX-License-Identifier: Apache-2.0
"""The syntaxes that put each argument in a tag of its own: GLM's, Qwen's and DeepSeek's."""

from hostler_engine.server.parsing.arguments import TOOL_NAME, Arguments, ToolSchemas
from hostler_engine.server.parsing.hermes import END, START
from hostler_engine.server.parsing.scanner import Parsing, Scanner

DSML = "\uff5cDSML\uff5c"
GLM_MARKERS = (START, END, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
QWEN_MARKERS = (START, END)
DEEPSEEK_MARKERS = (f"<{DSML}tool_calls>", f"</{DSML}tool_calls>")


def parse_glm(scanner: Scanner, tools: ToolSchemas, one_call: bool) -> Parsing[str | None]:
    """`NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`"""
    name, marker = yield from scanner.read_until("<arg_key>", END, START)
    if marker == START:  # the first was only talk of a call
        scanner.text = START + scanner.text
        return name
    if not marker or not TOOL_NAME.fullmatch(name.strip()):
        return name + marker
    arguments = Arguments(scanner, name.strip(), tools)
    while marker == "<arg_key>":
        key, _ = yield from scanner.read_until("</arg_key>")
        yield from scanner.read_until("<arg_value>")
        if not (yield from arguments.read(key.strip(), "</arg_value>")):
            return None
        _, marker = yield from scanner.read_until("<arg_key>", END)
    if marker:
        arguments.close()
    return None


def parse_qwen(scanner: Scanner, tools: ToolSchemas, one_call: bool) -> Parsing[str | None]:
    """`<function=NAME><parameter=K>V</parameter></function></tool_call>`, each piece on its own line."""
    name, read = yield from _read_name(scanner, "<function=", ">")
    if name is None:
        return read
    arguments = Arguments(scanner, name, tools)
    while (marker := (yield from scanner.read_until("<parameter=", "</function>", END))[1]) == "<parameter=":
        key, _ = yield from scanner.read_until(">")
        yield from scanner.accept("\n")
        if not (yield from arguments.read(key.strip(), "\n</parameter>", "</parameter>")):
            return None
    if marker:
        arguments.close()
    if marker != END:
        yield from scanner.read_until(END)
    return None


def parse_deepseek(scanner: Scanner, tools: ToolSchemas, one_call: bool) -> Parsing[str | None]:
    """Any number of `invoke name="NAME"` tags, holding `parameter name="K" string="true"` tags."""
    invoke, parameter, end = f'<{DSML}invoke name="', f'<{DSML}parameter name="', DEEPSEEK_MARKERS[1]
    name, read = yield from _read_name(scanner, invoke, '">')
    if name is None:
        return read
    while name is not None:
        arguments = Arguments(scanner, name, tools)
        while (marker := (yield from scanner.read_until(parameter, f"</{DSML}invoke>"))[1]) == parameter:
            key, _ = yield from scanner.read_until('"')
            flag, _ = yield from scanner.read_until(">")
            if not (yield from arguments.read(key, f"</{DSML}parameter>", is_string="false" not in flag)):
                return None
        if marker:
            arguments.close()
        if one_call:
            return None
        name, _ = yield from _read_name(scanner, invoke, '">')
    yield from scanner.read_until(end)
    return None


def _read_name(scanner: Scanner, before: str, after: str) -> Parsing[tuple[str | None, str]]:
    """The tool's name if one comes next, and all the text that was read."""
    space = yield from scanner.read_space()
    if not (yield from scanner.accept(before)):
        return None, space
    name, marker = yield from scanner.read_until(after)
    return name if marker and TOOL_NAME.fullmatch(name) else None, space + before + name + marker
