# SPDX-License-Identifier: Apache-2.0
"""What `hostler serve` prints: its progress, the engine's log, and at last a request to paste."""

import asyncio
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from hostler_api.api_keys import KEY_VARIABLE
from hostler_api.metrics import PLAIN_MARK, QUALIFICATION_HEADER
from hostler_api.reports import EngineReport

_ROUTINE_LINE = re.compile(r"\S+Z INFO ")
_GATES_REQUEST = '"qualification":true'  # Any client can send that header, so it hides a line only briefly.
_LATE_LINE_SECONDS = 2  # The lines of the gates' last requests may come after the port has opened.
_ERASE_LINE = "\r\x1b[K"
_REPEAT_SECONDS = 15  # This is how often a pipe hears of a stage that goes on.
_QUESTION = "What is the capital of France?"
_ANSWER_TOKENS = 200
_POLL_SECONDS = 0.1
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class StartOutput:
    """Writes to stderr. On a terminal the progress is one line that changes, and in a pipe it adds lines."""

    def __init__(self, *, is_verbose: bool) -> None:
        self._is_verbose = is_verbose
        self.serving_since: float | None = None
        """Until then, the progress stands in for the engine's INFO lines."""
        self.is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._started_at = time.monotonic()
        self._stage: str | None = None
        self._repeated_at = self._started_at
        self._status = ""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def say(self, text: str) -> None:
        self._write(f"{_ERASE_LINE if self._status else ''}{text}\n{self._status}")

    def relay(self, log_line: str) -> None:
        if self.serving_since is None:
            is_hidden = _ROUTINE_LINE.match(log_line) is not None
        else:
            is_hidden = _GATES_REQUEST in log_line and self.seconds < self.serving_since + _LATE_LINE_SECONDS
        if self._is_verbose or not is_hidden:
            self.say(log_line)

    def relay_if_verbose(self, log_line: str) -> None:
        if self._is_verbose:
            self.say(log_line)

    def show_progress(self, stage: str, detail: str = "") -> None:
        text = f"{stage}{': ' if detail else ''}{detail} ({self.seconds:.0f} s)"
        if self.is_terminal:
            if (status := text[: self._columns() - 1]) != self._status:  # A line that wraps cannot be erased.
                self._status = status
                self._write(_ERASE_LINE + status)
        elif stage != self._stage or time.monotonic() - self._repeated_at >= _REPEAT_SECONDS:
            self._stage = stage
            self._repeated_at = time.monotonic()
            self.say(text)

    def show_phase(self, source: str, readiness: dict[str, str]) -> None:
        """Shows what `/ready` says of an engine that is not ready."""
        detail = readiness["detail"]
        if readiness["status"] == "Downloading":
            self.show_progress(f"Fetching {source}", detail if detail[:1].isdigit() else "")
        elif readiness["status"] == "Starting":
            loaded = detail.partition(": ")[2]
            is_loaded = loaded.startswith("100%")
            self.show_progress(*(["Warming up"] if is_loaded else ["Loading the model", loaded]))

    def end_progress(self) -> None:
        if self._status:
            self._status = ""
            self._write(_ERASE_LINE)

    def _columns(self) -> int:
        with suppress(OSError):
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
        return 80

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A closed terminal is no reason to stop serving.
            sys.stderr.write(text)
            sys.stderr.flush()


def describe_engine(report: EngineReport, seconds: float) -> str:
    capacity = report.capacity
    tokens = capacity.blocks * capacity.block_size
    return (
        f"Loaded in {seconds:.0f} s, on {report.device} in {report.dtype}. The KV cache holds "
        f"{tokens:,} tokens; the longest sequence is {capacity.max_model_len:,}."
    )


def private_client(url: str, key: str | None) -> httpx.AsyncClient:
    """Returns a client of the engine whose requests count as the gates' traffic, and not as users'."""
    headers = {QUALIFICATION_HEADER.encode(): PLAIN_MARK.encode()}
    if key:
        headers[b"Authorization"] = f"Bearer {key}".encode()
    return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=None)


async def wait_until_ready(
    http: httpx.AsyncClient, model: str, on_phase: Callable[[dict[str, str]], None]
) -> tuple[EngineReport, str, dict[str, Any]]:
    """Returns the engine's report, and the path and body of a request that it takes."""
    while True:
        with suppress(httpx.TransportError):  # An engine that has ended cancels this task.
            if (readiness := await http.get("/ready")).is_success:
                path, body = await first_request(http, model)
                report = await http.get("/hostler/report")
                if report.is_success and (await http.get("/ready")).is_success:
                    return EngineReport.model_validate_json(report.content), path, body
            else:
                on_phase(readiness.json())
        await asyncio.sleep(_POLL_SECONDS)


async def first_request(http: httpx.AsyncClient, model: str) -> tuple[str, dict[str, Any]]:
    """Returns a path and a body that the model takes. It may have no chat template, or no tokenizer."""
    prompts: dict[str, dict[str, Any]] = {
        "/chat/completions": {"messages": [{"role": "user", "content": _QUESTION}]},
        "/completions": {"prompt": _QUESTION},
    }
    for path, prompt in prompts.items():
        response = await http.post("/tokenize", json={"model": model, **prompt})
        if response.is_success and (room := response.json()["max_model_len"] - response.json()["count"]) > 0:
            return path, {"model": model, "max_tokens": min(room, _ANSWER_TOKENS), **prompt}
    return "/completions", {"model": model, "max_tokens": 8, "prompt": [1, 2, 3]}


def serving_message(url: str, path: str, body: dict[str, Any], *, has_key: bool) -> str:
    address = httpx.URL(url)
    base = f"{address.copy_with(host=_WILDCARDS.get(address.host, address.host))}/v1"
    reach = ", and on this machine's other addresses" if address.host in _WILDCARDS else ""
    lines = [
        f"curl {shlex.quote(base + path)} -H 'Content-Type: application/json'",
        *([f'-H "Authorization: Bearer ${KEY_VARIABLE}"'] if has_key else []),
        f"-d {shlex.quote(json.dumps(body))}",
    ]
    invitation = f"Try it, with a key in {KEY_VARIABLE}:" if has_key else "Try it:"
    request = " \\\n    ".join(lines)
    return f"Serving on {base}{reach}\nModel: {body['model']}\n{invitation}\n\n  {request}\n"
