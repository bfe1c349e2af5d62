# SPDX-License-Identifier: Apache-2.0
"""Builds a call's JSON arguments from keys and raw values, as they stream in."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from hostler_engine.server.json_bounds import is_too_deep
from hostler_engine.server.limits import MAX_JSON_DEPTH
from hostler_engine.server.parsing.scanner import Parsing, Scanner

ToolSchemas = Mapping[str, dict[str, Any]]  # each tool's parameters, by its name

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")

_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # templates print history so
_JSON_TYPES = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


def strict_json(text: str) -> Any:
    """Raises `ValueError` for all that a client could not parse, such as NaN and half a surrogate pair."""
    try:
        document = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if is_too_deep(document):
        raise ValueError(f"it nests more than {MAX_JSON_DEPTH} deep")
    return document


def whole_arguments(text: str) -> dict[str, Any] | None:
    """None for a call that was cut short or is malformed."""
    try:
        arguments = strict_json(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


class Arguments:
    def __init__(self, scanner: Scanner, name: str, tools: ToolSchemas) -> None:
        self._scanner = scanner
        self._schema = tools.get(name, {})
        self._separator = ""
        scanner.emit("call", name)
        self._emit("{")

    def read(self, key: str, *ends: str, is_string: bool | None = None) -> Parsing[bool]:
        """Reads one value, typed by the tool's schema unless the syntax says. False if the text ran out."""
        self._emit(f"{self._separator}{_quoted(key)}: ")
        self._separator = ", "
        types = self._types(key) if is_string is None else {"string"} if is_string else set()
        if types == {"string"}:
            self._emit('"')
            end = yield from self._scanner.stream_until(lambda text: self._emit(_quoted(text)[1:-1]), *ends)
            self._emit('"' if end else "")
        else:
            text, end = yield from self._scanner.read_until(*ends)
            self._emit(_typed(text, types) if end else "")
        return bool(end)

    def close(self) -> None:
        """Not called for a value that was cut short, so that no client mistakes it for whole."""
        self._emit("}")

    def _emit(self, text: str) -> None:
        self._scanner.emit("arguments", text)

    def _types(self, key: str) -> set[str]:
        """The JSON types that the schema allows for a key; empty if it does not say."""
        types: set[str] = set()
        pending, followed = [_at(self._schema, "properties", key)], set()
        while pending:
            if not isinstance(schema := pending.pop(), dict):
                continue
            types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
            for example in _listed(schema.get("enum")) + _listed(schema.get("const")):
                types |= _JSON_TYPES[type(example)]
            pending += [
                branch for word in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(word))
            ]
            if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                pending.append(_at(self._schema, *reference.split("/")[1:]))
        return types


def _typed(text: str, types: set[str]) -> str:
    """As JSON where the text is JSON and a string was not meant."""
    literal = _PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        value = strict_json(literal)
    except ValueError:
        return _quoted(text)
    meant_string = "string" in types and (isinstance(value, str) or not _JSON_TYPES[type(value)] & types)
    return _quoted(text) if meant_string else literal


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _at(document: Any, *path: str) -> Any:
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document
