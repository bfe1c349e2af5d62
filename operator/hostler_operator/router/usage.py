# SPDX-License-Identifier: Apache-2.0
"""Counts an answer's tokens as it passes, without parsing more than its `usage`.

Within a JSON string a quote is escaped, so no text of a prompt or an answer can pass for that key. A tool's
schema or arguments can have it, but every API writes its own usage after those, so the last one counts.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

_USAGE = b'"usage":'
_USAGE_EVENT = b'"choices":[],"usage":{'
_USAGE_BYTES = 1024
_EVENT_END = b"\n\n"
_CHUNK_END_BYTES = len(_EVENT_END + b"\r\n")
_COMMENT = ord(":")
_MAX_EVENT_BYTES = 2**16  # A longer event passes in pieces.
_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Usage:
    prompt: int = 0
    cached: int = 0
    output: int = 0
    is_estimate: bool = False


class Meter:
    """Until the answer reports its usage, the prompt is judged by its size and each event is a token."""

    def __init__(
        self, path: str, body_bytes: int, spend: Callable[[int], None], *, hides_usage: bool
    ) -> None:
        """`hides_usage` drops the chunk with the usage, which the client did not ask for."""
        self._path = path
        self._prompt_estimate = -(-body_bytes // _BYTES_PER_TOKEN)
        self._spend = spend
        self._hides_usage = hides_usage
        self._is_charged = False
        self._events = 0
        self._unsent = b""
        self._tail = b""
        self._usage_text = b""

    @property
    def spent(self) -> int:
        return self._is_charged * self._prompt_estimate + self._events

    def charge_prompt(self) -> None:
        self._is_charged = True
        self._spend(self._prompt_estimate)

    def read_json(self, data: bytes) -> bytes:
        self._find_usage(data)
        return data

    def read_token(self, chunk: bytes, start: int) -> bool:
        """Counts an HTTP chunk whose content, from `start` on, is one whole event with no usage.

        For any other it returns False, and the content is left to `read_events`.
        """
        is_one_event = chunk.find(_EVENT_END, start) == len(chunk) - _CHUNK_END_BYTES
        if (
            not is_one_event
            or self._unsent
            or self._tail
            or chunk[start] == _COMMENT
            or chunk.find(_USAGE) >= 0
        ):
            return False
        self._events += 1
        self._spend(1)
        return True

    def read_events(self, data: bytes) -> bytes:
        """Returns whole events. An empty piece ends the stream."""
        if self._unsent or not data.endswith(_EVENT_END):
            data = self._whole_events(data)
        events = data.count(_EVENT_END) - data.startswith(b":")  # A comment comes alone.
        self._events += events
        self._spend(events)
        if self._tail or _USAGE in data or not data.endswith(_EVENT_END):
            self._find_usage(data)
            if data.endswith(_EVENT_END):
                self._tail = b""
            if self._hides_usage and (at := data.rfind(_USAGE_EVENT)) >= 0:
                before, end, _ = data[:at].rpartition(_EVENT_END)
                data = before + end + data[at:].partition(_EVENT_END)[2]
        return data

    def usage(self, *, is_complete: bool) -> Usage:
        reported = _parse_usage(self._usage_text)
        if is_complete and reported is not None:
            return reported
        # Only Messages tells the prompt's size first. Elsewhere an early usage may be an echo of the request.
        if self._path == "/v1/messages" and self._events and reported is not None:
            return Usage(
                reported.prompt, reported.cached, max(reported.output, self._events), is_estimate=True
            )
        return Usage(self._prompt_estimate, 0, self._events, is_estimate=True)

    def _whole_events(self, piece: bytes) -> bytes:
        data = self._unsent + piece
        whole, end, self._unsent = data.rpartition(_EVENT_END)
        if piece and len(self._unsent) <= _MAX_EVENT_BYTES:
            return whole + end
        self._unsent = b""
        return data

    def _find_usage(self, data: bytes) -> None:
        window = self._tail + data
        if (at := window.rfind(_USAGE)) >= 0:
            self._usage_text = window[at + len(_USAGE) : at + _USAGE_BYTES]
        self._tail = window[-_USAGE_BYTES:]


def _parse_usage(text: bytes) -> Usage | None:
    """Reads the usage of any of the APIs. Anthropic's leaves the cached tokens out of `input_tokens`."""
    try:
        usage = json.JSONDecoder().raw_decode(text.decode(errors="replace").lstrip())[0]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        counts = [
            usage.get("prompt_tokens", usage.get("input_tokens")) + read + written,
            details.get("cached_tokens") or read,
            usage.get("completion_tokens", usage.get("output_tokens")),
        ]
    except (ValueError, RecursionError, AttributeError, TypeError):
        return None
    if not all(isinstance(count, int) and 0 <= count < 2**40 for count in counts):
        return None
    return Usage(prompt=counts[0], cached=counts[1], output=counts[2])
