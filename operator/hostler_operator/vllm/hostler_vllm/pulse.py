# SPDX-License-Identifier: Apache-2.0
"""Looks at vLLM from outside. Its /health passes while its engine is stuck."""

import http.client
import json
import re
import time

# The cache's usage moves with each chunk of a long prefill, which the token counts do not.
PROGRESS_METRICS = (
    "vllm:generation_tokens_total",
    "vllm:prompt_tokens_total",
    "vllm:kv_cache_usage_perc",
    "vllm:request_success_total",
)
_PROGRESS = re.compile(rf"(?m)^(?:{'|'.join(PROGRESS_METRICS)})[{{ ].*$")


def get(port: int, path: str) -> tuple[int, str]:
    """The status is 0 if nothing answers."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode(errors="replace")
    except (OSError, http.client.HTTPException):
        return 0, ""
    finally:
        connection.close()


class Pulse:
    def __init__(self, port: int) -> None:
        self._port = port
        self._progress: list[str] = []
        self._moved_at = time.monotonic()

    def count(self, what: str) -> int | None:
        """One of the guard's counts."""
        try:
            return int(json.loads(get(self._port, "/ready")[1])[what])
        except (ValueError, KeyError):
            return None

    def seconds_stuck(self) -> float:
        if self.count("awaitingEngine") == 0:
            self._moved_at = time.monotonic()
        elif (progress := _PROGRESS.findall(get(self._port, "/metrics")[1])) and progress != self._progress:
            self._progress, self._moved_at = progress, time.monotonic()
        return time.monotonic() - self._moved_at
