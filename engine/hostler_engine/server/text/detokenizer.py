# SPDX-License-Identifier: Apache-2.0
"""Tokens to streamed text: whole characters only, and never a piece of a stop string."""

import codecs
from collections.abc import Callable, Sequence


def held_back(text: str, markers: Sequence[str]) -> int:
    """How many characters at the end of `text` may be the start of a marker."""
    # Place by place, so that text which was passed on is never looked at again.
    for start in range(max(0, len(text) - max(map(len, markers), default=0) + 1), len(text)):
        tail = text[start:]
        for marker in markers:
            if marker.startswith(tail) and marker != tail:
                return len(tail)
    return 0


def first_match(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """The marker that is complete first, and where it starts."""
    matches = [
        (start + len(marker), start, marker) for marker in markers if (start := text.find(marker)) >= 0
    ]
    return min(matches)[1:] if matches else None


class Detokenizer:
    def __init__(self, token_bytes: Callable[[int], bytes], stop: Sequence[str], *, keep_stop: bool) -> None:
        self._token_bytes = token_bytes
        self._stop = stop
        self._keep_stop = keep_stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped_by: str | None = None

    def feed(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is now certain. Feed no more once `stopped_by` is set."""
        text = self._held + self._utf8.decode(self._token_bytes(token))
        if not self._stop:
            return text
        if may_stop and (match := first_match(text, self._stop)):
            start, self.stopped_by = match
            self._held = ""
            self._utf8.reset()
            return text[: start + len(self.stopped_by) * self._keep_stop]
        certain = len(text) - held_back(text, self._stop)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back for a stop string that never came. Half a character is dropped."""
        return self._held
