# SPDX-License-Identifier: Apache-2.0
"""Holds JSON that a client or a model shapes freely to the limits on size and depth."""

from collections.abc import Iterable
from typing import Any

from hostler_engine.server.errors import ApiError, invalid
from hostler_engine.server.limits import MAX_JSON_DEPTH, MAX_JSON_OBJECTS, MAX_JSON_VALUES


def check_size(documents: Iterable[bytes | bytearray], param: str | None) -> None:
    """Of them all together. It counts punctuation, before a parser spends a hundred bytes on each `{}`."""
    values = objects = 0
    for document in documents:
        unescaped = bytes(document).replace(b"\\\\", b"").replace(b'\\"', b"")
        objects += unescaped.count(b'"') // 2
        if objects <= MAX_JSON_OBJECTS:
            outside_strings = b"".join(unescaped.split(b'"')[::2])
            objects += outside_strings.count(b"{") + outside_strings.count(b"[")
            values += outside_strings.count(b",") + 1
        if objects > MAX_JSON_OBJECTS or values > MAX_JSON_VALUES:
            message = (
                f"The JSON in {param or 'the body'} has over {MAX_JSON_VALUES} values, or over "
                f"{MAX_JSON_OBJECTS} objects, arrays and strings. Send less in one request."
            )
            raise ApiError(413, message, param=param, code="body_too_large")


def check_depth(document: Any, param: str) -> None:
    """Before anything recurses into it."""
    if is_too_deep(document):
        raise invalid(param, f"{param} nests objects and arrays more than {MAX_JSON_DEPTH} deep.")


def is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [value for value in level if isinstance(value, (dict, list))]
        if not containers:
            return False
        level = [child for container in containers for child in _children(container)]
    return True


def _children(container: dict[str, Any] | list[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
