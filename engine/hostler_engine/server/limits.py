# SPDX-License-Identifier: Apache-2.0
"""Bounds on one request, each far above what agents send."""

from collections.abc import Iterable
from typing import Any

from hostler_engine.server.errors import invalid

MAX_BODY_BYTES = 32 * 2**20
UPLOAD_SILENCE_SECONDS = 30
MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 16384
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 64
MAX_LOGIT_BIASES = 1024
MAX_SALT_LENGTH = 1024
MAX_TOOLS = 1024
MAX_COUNTED_TOKENS = 2**20  # by the routes that only tokenize; at least the context length
MAX_JSON_DEPTH = 64
MAX_GRAMMAR_BYTES = 2**20


def check_depth(document: Any, param: str) -> None:
    """For JSON that the client shapes freely, before anything recurses into it."""
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return
        level = [child for container in containers for child in _children(container)]
    raise invalid(param, f"{param} nests objects and arrays more than {MAX_JSON_DEPTH} deep.")


def _children(container: dict[str, Any] | list[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
