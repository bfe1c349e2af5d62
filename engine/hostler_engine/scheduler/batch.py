# SPDX-License-Identifier: Apache-2.0
"""Fills one step: decodes first, then chunks of prefill in order of rank."""

from dataclasses import dataclass
from operator import attrgetter

from hostler_api.reports import Capacity
from hostler_engine.protocol.step import Chunk, PageGrant, StepPlan
from hostler_engine.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Step:
    """A plan, and the sequence behind each of its chunks."""

    plan: StepPlan
    sequences: list[Sequence]
    tokens: int

    def __iter__(self) -> "zip[tuple[Sequence, Chunk]]":
        return zip(self.sequences, self.plan.chunks, strict=True)


def fill_step(running: list[Sequence], budget: int, capacity: Capacity, now: float) -> Step | None:
    """Marks the chosen chunks as in flight on their sequences."""
    if budget <= len(running):  # too small for all, so they take turns
        order = sorted(running, key=attrgetter("served_at"))
    else:
        order = sorted(running, key=lambda sequence: sequence.backlog > 1)
    sequences, chunks, starts, grants = [], [], [], []
    left, masked = budget, False
    depth = capacity.draft_depth if budget >= len(running) * (1 + capacity.draft_depth) else 0
    for sequence in order:
        row, backlog = sequence.row, sequence.backlog
        room = min(
            left, min(len(sequence.blocks) * capacity.block_size, capacity.max_model_len) - sequence.scheduled
        )
        count = min(backlog, room)
        if not count or row is None:
            continue
        if sequence.queue_seconds is None:
            sequence.queue_seconds, sequence.cached_tokens = now - sequence.arrived, sequence.scheduled
        if not sequence.started:
            starts.append(sequence.start(row))
        if sequence.granted < len(sequence.blocks):
            grants.append(PageGrant(row, 0, sequence.granted, sequence.blocks[sequence.granted :]))
            sequence.granted = len(sequence.blocks)
        samples = count == backlog
        drafts = depth if sequence.drafting and room > depth else 0
        count += drafts
        chunks.append(Chunk(row, sequence.scheduled, count, samples, drafts))
        sequences.append(sequence)
        masked |= samples and sequence.constraint is not None
        sequence.scheduled += count
        sequence.unseen += samples + drafts
        sequence.drafting = samples
        sequence.steps += 1
        sequence.served_at = now
        left -= count
    return Step(StepPlan(chunks, starts, grants, masked), sequences, budget - left) if chunks else None
