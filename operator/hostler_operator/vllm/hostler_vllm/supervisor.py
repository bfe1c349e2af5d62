# SPDX-License-Identifier: Apache-2.0
"""PID 1 of a vLLM pod: starts LMCache and vLLM, restarts them by the policy, drains, and says why it ends."""

import json
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from .child import Child, oom_kills, reap_orphans
from .disk import disk_adapter
from .pulse import Pulse, get
from .settings import DRAINING_VARIABLE, RESTARTS_VARIABLE, Settings, read_settings

VLLM_MODULE = "vllm.entrypoints.cli.main"
LMCACHE_MODULE = "lmcache.cli.main"
_POLL_SECONDS = 0.5
_EXIT_SECONDS = 5
_LONGEST_BACKOFF = 60
_START_MARGIN = 600
_CAUSES = {"EngineHung": "hang", "DeviceOutOfMemory": "oom", "HostOutOfMemory": "host_oom"}

Failure = tuple[str, str]
"""A reason and a message."""


class Supervisor:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings = settings
        self._draining = scratch / "draining"
        self._children: list[Child] = []
        self._counts = dict.fromkeys(["crash", *_CAUSES.values()], 0)
        self._start_limit = math.inf  # The pod's startup probe bounds the first start.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._draining.touch())

    def run(self) -> Failure | None:
        settings = self._settings
        restarts: list[float] = []
        while failure := self._run_once():
            restarts = [moment for moment in restarts if time.monotonic() - moment < settings.window]
            if self._start_limit == math.inf or len(restarts) >= settings.max_restarts:
                return failure
            print(f"hostler: Restarting vLLM after {failure[0]}: {failure[1]}", flush=True)
            self._counts[_CAUSES.get(failure[0], "crash")] += 1
            due = time.monotonic() + min(settings.backoff * 2 ** min(len(restarts), 32), _LONGEST_BACKOFF)
            restarts.append(time.monotonic())
            while time.monotonic() < due and self._goes_on():
                pass
        return None

    def _run_once(self) -> Failure | None:
        kills = oom_kills()
        try:
            is_ready = self._start()
            is_hung = is_ready and self._watch()
            if self._draining.exists():
                if is_ready:
                    self._drain()
                return None
            if oom_kills() > kills:
                remedy = "Raise resources.limits.memory, or lower kvCache.dram.size."
                return "HostOutOfMemory", f"The kernel killed vLLM or LMCache for its memory. {remedy}"
            if is_hung:
                return "EngineHung", f"vLLM made no progress for {self._settings.hang_timeout:g} s."
            if ended := next((child for child in self._children if child.has_ended), None):
                return ended.explain(was_ready=is_ready)
            return "EngineHung", f"vLLM did not come back within {self._start_limit:.0f} s."
        finally:
            while self._children:
                self._children.pop().stop(_EXIT_SECONDS if self._draining.exists() else 0)
            reap_orphans()

    def _start(self) -> bool:
        settings, began = self._settings, time.monotonic()
        if settings.lmcache is not None:
            disk = (
                [disk_adapter(Path(settings.disk_folder), settings.disk_bytes)]
                if settings.disk_folder
                else []
            )
            self._children.append(Child("LMCache", LMCACHE_MODULE, ["server", *disk, *settings.lmcache], {}))
            if not self._await(settings.lmcache_port, "/healthcheck", began):
                return False
        environment = {
            "PYTHONPATH": os.pathsep.join(
                filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])])
            ),
            DRAINING_VARIABLE: str(self._draining),
            RESTARTS_VARIABLE: json.dumps(self._counts),
        }
        self._children.append(Child("vLLM", VLLM_MODULE, ["serve", *settings.vllm], environment))
        is_ready = self._await(settings.port, "/health", began)
        if is_ready and self._start_limit == math.inf:
            self._start_limit = 2 * (time.monotonic() - began) + _START_MARGIN
        return is_ready

    def _await(self, port: int, path: str, began: float) -> bool:
        while self._goes_on() and time.monotonic() - began < self._start_limit:
            if get(port, path)[0] == 200:
                return True
        return False

    def _watch(self) -> bool:
        """Returns whether it ends because of a hang."""
        pulse = Pulse(self._settings.port)
        while self._goes_on(min(4 * _POLL_SECONDS, self._settings.hang_timeout / 4)):
            if pulse.seconds_stuck() > self._settings.hang_timeout:
                return True
        return False

    def _goes_on(self, pause: float = _POLL_SECONDS) -> bool:
        time.sleep(pause)
        return not self._draining.exists() and not any(child.has_ended for child in self._children)

    def _drain(self) -> None:
        """vLLM would cut its streams at SIGTERM, so it gets none until they have ended."""
        began, pulse = time.monotonic(), Pulse(self._settings.port)
        while (waited := time.monotonic() - began) < self._settings.drain_seconds:
            is_idle = waited >= self._settings.drain_delay and pulse.count("requests") == 0
            if is_idle or self._children[-1].has_ended:
                break
            time.sleep(_POLL_SECONDS)


def main(termination_log: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        failure = Supervisor(read_settings(), Path(scratch)).run()
    if failure is not None:
        reason, message = failure
        report = {"version": 1, "reason": reason, "message": message[:600]}
        Path(termination_log).write_text(json.dumps(report))
        sys.exit(f"hostler: {reason}: {message}")
