# SPDX-License-Identifier: Apache-2.0
"""What stays the same in every request of one conversation. Requests that share it share a replica."""

import hashlib
import json
from itertools import takewhile
from typing import Any

_PROMPT_CHARACTERS = 4096
_PROMPT_TOKENS = 1024
_OPENING_ROLES = ("system", "developer", "user")


def affinity_of(body: bytes) -> bytes | None:
    """None for a request with no prompt. A bad one is left for a replica to refuse."""
    try:
        opening = _opening(json.loads(body))
        return hashlib.sha256(json.dumps(opening).encode()).digest() if opening else None
    except (ValueError, RecursionError, AttributeError, TypeError, LookupError):
        return None


def _opening(request: dict[str, Any]) -> Any:
    if key := request.get("prompt_cache_key"):
        return key
    turns = request.get("messages") or request.get("input")
    if isinstance(turns, str):
        return [turns]
    if turns:
        # All that comes before the first answer: agents open with several messages, the first ones alike.
        return [
            _text(turn["content"])
            for turn in takewhile(lambda turn: turn.get("role") in _OPENING_ROLES, turns)
        ]
    prompt = request.get("prompt")
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        prompt = prompt[0]
    return prompt and prompt[: _PROMPT_CHARACTERS if isinstance(prompt, str) else _PROMPT_TOKENS]


def _text(content: str | list[dict[str, Any]]) -> str:
    """From turn to turn, clients move cache marks, and switch between a string and a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
