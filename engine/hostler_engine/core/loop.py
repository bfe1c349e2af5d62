# SPDX-License-Identifier: Apache-2.0
"""The step loop. Where steps run behind the host's back, it plans step n + 1 while step n runs."""

import time
from collections import deque

from hostler_engine.cache.offload import Offload
from hostler_engine.protocol.step import MAX_STEPS_IN_FLIGHT, Executor, StepOutOfMemoryError
from hostler_engine.scheduler.batch import Step
from hostler_engine.scheduler.scheduler import Scheduler


class StepLoop:
    """Carries plans from the scheduler to the executor, and results back."""

    def __init__(self, scheduler: Scheduler, executor: Executor, tiers: Offload | None) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._tiers = tiers
        self._depth = (MAX_STEPS_IN_FLIGHT if executor.overlaps else 1) + executor.report.capacity.stages - 1
        self._in_flight: deque[tuple[Step, float]] = deque()  # with the time each was submitted
        self._collected_at = 0.0

    def turn(self) -> bool:
        """Submits a step, collects one, or both. False if there was nothing to do."""
        step = self._scheduler.plan()
        if step is None and not self._in_flight:
            return False
        if step is not None:
            self._submit(step)
        if step is None or len(self._in_flight) == self._depth:
            self._collect()
        return True

    def _submit(self, step: Step) -> None:
        submitted_at = time.monotonic()
        try:
            self._executor.submit(step.plan)
            if step.plan.masked:  # its masks depend on the last tokens, and are made while its layers run
                self._drain()
                self._executor.sample(self._scheduler.masks(step))
        except StepOutOfMemoryError:
            self._drain()
            self._scheduler.roll_back(step)
        else:
            self._in_flight.append((step, submitted_at))

    def _drain(self) -> None:
        while self._in_flight:
            self._collect()

    def _collect(self) -> None:
        step, submitted_at = self._in_flight.popleft()
        result = self._executor.collect()
        began, self._collected_at = max(submitted_at, self._collected_at), time.monotonic()
        # A step of few tokens is bound by memory, and says little about the speed of a prefill.
        if self._tiers is not None and 4 * step.tokens >= self._executor.report.capacity.max_batch_tokens:
            self._tiers.observe_prefill(step.tokens, self._collected_at - began)
        self._scheduler.complete(step, result)
