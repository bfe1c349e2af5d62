# SPDX-License-Identifier: Apache-2.0
"""Serves the socket between turns of the step loop."""

import time
from collections.abc import Callable

from hostler_engine.cache.offload import Offload
from hostler_engine.core.channel import Channel
from hostler_engine.core.grammar import GrammarCompiler
from hostler_engine.core.loop import StepLoop
from hostler_engine.protocol.messages import Abort, Draining, Stats, ToCore, Update
from hostler_engine.protocol.step import Executor
from hostler_engine.scheduler.scheduler import Scheduler

_IDLE_SECONDS = 1.0  # before the books are checked, which would delay a request that follows at once


class Service:
    def __init__(
        self,
        channel: Channel,
        executor: Executor,
        grammars: GrammarCompiler,
        tiers: Offload | None,
        tell_ranks: Callable[[Draining], None] = lambda _: None,
    ) -> None:
        self._channel = channel
        self._grammars = grammars
        self._tell_ranks = tell_ranks
        self._scheduler = Scheduler(executor.report.capacity, tiers)
        self._loop = StepLoop(self._scheduler, executor, tiers)
        self._reported: Stats | None = None
        self._check_at: float | None = None

    def run(self) -> None:
        """Serves until the channel closes, which raises `ConnectionError`."""
        while True:
            busy = self._loop.turn()
            self._report()
            if busy:
                self._check_at = time.monotonic() + _IDLE_SECONDS
            for message in self._channel.receive(0 if busy else self._rest()):
                self._handle(message)

    def _rest(self) -> float | None:
        """Checks the books if that is due, and returns how long the loop may sleep."""
        if self._check_at is None:
            return None
        if (left := self._check_at - time.monotonic()) > 0:
            return left
        self._scheduler.check()
        self._check_at = None
        return None

    def _handle(self, message: ToCore) -> None:
        if isinstance(message, Abort):
            self._scheduler.abort(message.id)
        elif isinstance(message, Draining):
            self._tell_ranks(message)
        elif message.grammar is None:
            self._scheduler.add(message)
        else:
            constraint = self._grammars.compile(message.grammar, message.sampling.stop_tokens)
            self._scheduler.add(message, constraint)

    def _report(self) -> None:
        outputs, stats = self._scheduler.take_outputs(), self._scheduler.stats()
        if outputs or stats != self._reported:
            self._channel.send(Update(outputs, stats))
            self._reported = stats
