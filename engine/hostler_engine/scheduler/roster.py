# SPDX-License-Identifier: Apache-2.0
"""Which sequences run and which wait: admission, preemption, and the order that decides both."""

import math
from bisect import insort
from itertools import count
from operator import attrgetter

from hostler_engine.scheduler.residency import Residency
from hostler_engine.scheduler.sequence import Sequence

# Past either of these, a sequence goes ahead of every priority, behind only older ones that did the same.
PATIENCE_SECONDS = 30.0
PATIENCE_PREEMPTIONS = 8

_RANK = attrgetter("rank")


class Roster:
    """Both lists are in order of rank: priority, then arrival."""

    def __init__(self, residency: Residency, now: float) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self.deferred = 0  # waiting for a grammar or for another's prefill, as of the last `update`
        self._residency = residency
        self._arrivals = count()
        self._aged_at = now

    def add(self, sequence: Sequence) -> None:
        sequence.rank = (sequence.request.priority, next(self._arrivals))
        insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._residency.leave(sequence)
        else:
            self.waiting.remove(sequence)

    def update(self, now: float) -> None:
        """Gives running sequences room for their next tokens, and what is left to waiting ones."""
        self.deferred = 0
        if now - self._aged_at >= 1:
            self._age(now)
        for sequence in [each for each in self.running if each.stranded]:
            self._send_back(sequence)
        if self._grow():
            self._admit()

    def _age(self, now: float) -> None:
        for sequences in (self.running, self.waiting):
            for sequence in sequences:
                if sequence.served_at < self._aged_at:  # equal if the plan that last aged it served it
                    sequence.waited += now - self._aged_at
                if sequence.waited >= PATIENCE_SECONDS or sequence.preemptions >= PATIENCE_PREEMPTIONS:
                    sequence.rank = (-math.inf, sequence.rank[1])
            sequences.sort(key=_RANK)
        self._aged_at = now

    def _grow(self) -> bool:
        """False while someone waits for blocks that will soon be free."""
        index = 0
        while index < len(self.running):
            if self._residency.grow(self.running[index]):
                index += 1
            elif self._residency.will_free_blocks:
                return False
            else:
                self._preempt()
        return True

    def _admit(self) -> None:
        """Nobody passes a sequence that waits for room, or a long prompt would wait for good."""
        index = 0
        while index < len(self.waiting):
            sequence = self.waiting[index]
            if sequence in self._residency.leaving:
                return
            match = self._residency.match(sequence)
            if self._is_deferred(sequence, match.found, match.hashes[match.found :]):
                self.deferred += 1
                index += 1
            elif self._residency.enter(sequence, match):
                insort(self.running, self.waiting.pop(index), key=_RANK)
            elif not self._residency.leaving and self._may_displace(sequence, match.found):
                self._preempt()
            else:
                return

    def _is_deferred(self, sequence: Sequence, shared: int, missing: list[bytes]) -> bool:
        if sequence.constraint is not None and not sequence.constraint.ready:
            return True
        # Requests with one prompt often come together. The first computes it and the rest share it.
        return bool(missing) and any(
            other.published <= shared < len(other.chain.hashes)
            and other.chain.hashes[shared] == missing[0]
            and other.rank < sequence.rank
            for other in self.running
        )

    def _may_displace(self, sequence: Sequence, shared: int) -> bool:
        """Whether running sequences of a worse priority hold the room that this one needs."""
        room, found = self._residency.pool.available + shared, False
        for other in reversed(self.running):
            if other.rank < sequence.rank or other.request.priority <= sequence.request.priority:
                break
            room, found = room + len(other.blocks), True
        return found and room >= self._residency.blocks_for(len(sequence.tokens))

    def _preempt(self) -> None:
        self.running[-1].preemptions += 1
        self.preemptions += 1
        self._send_back(self.running[-1])

    def _send_back(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._residency.leave(sequence)
        insort(self.waiting, sequence, key=_RANK)
