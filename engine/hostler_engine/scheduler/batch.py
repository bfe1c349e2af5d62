# SPDX-License-Identifier: Apache-2.0
"""Fills one step within a token budget: decodes first, then chunks of prefill."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from hostler_api.reports import Capacity
from hostler_engine.protocol.step import BlockTableUpdate, Chunk, RequestStart, StateSave, StepPlan
from hostler_engine.scheduler.kv_cache_manager import KVCacheManager
from hostler_engine.scheduler.prefill_order import PrefillOrder
from hostler_engine.scheduler.prefill_pacer import PrefillPacer
from hostler_engine.scheduler.sequence import Sequence
from hostler_kernels.runtime.rounding import ceil_div

_STEPS_TO_DOUBLE_BUDGET = 64


@dataclass(frozen=True)
class Step:
    """A plan, and the sequence behind each of its chunks."""

    plan: StepPlan
    sequences: list[Sequence]
    num_tokens: int
    num_prefill_tokens: int  # among `num_tokens`

    def __iter__(self) -> Iterator[tuple[Sequence, Chunk]]:
        return zip(self.sequences, self.plan.chunks, strict=True)


class TokenBudget:
    """The tokens that a step may run. It halves when a step runs out of memory, and recovers slowly."""

    def __init__(self, max_tokens: int) -> None:
        self.num_tokens = max_tokens
        self._max_tokens = max_tokens
        self._num_good_steps = 0

    def step_succeeded(self) -> None:
        self._num_good_steps += 1
        if self._num_good_steps % _STEPS_TO_DOUBLE_BUDGET == 0:
            self.num_tokens = min(self._max_tokens, 2 * self.num_tokens)

    def step_failed(self, num_tokens: int) -> None:
        self._num_good_steps = 0
        self.num_tokens = max(1, num_tokens // 2)

    def reset(self) -> None:
        """Restores the full budget, for when the cause of the failures is known to be gone."""
        self.num_tokens = self._max_tokens


def fill_step(
    running: list[Sequence],
    budget: int,
    capacity: Capacity,
    kv_cache: KVCacheManager,
    prefill_order: PrefillOrder,
    pacer: PrefillPacer | None,
    now: float,
    draft_depth: int = 0,
) -> Step | None:
    """Chooses the next step's chunks, and counts them as in flight on their sequences."""
    sequences: list[Sequence] = []
    chunks: list[Chunk] = []
    starts: list[RequestStart] = []
    updates: list[BlockTableUpdate] = []
    masked = False
    if budget < len(running) * (1 + draft_depth):
        draft_depth = 0
    state_interval = capacity.resume_blocks * capacity.block_size
    has_states = capacity.state_blocks > 0
    inner_saves_left = capacity.inner_saves

    order, budget = _in_serving_order(running, budget, 1 + draft_depth, prefill_order, pacer)
    if capacity.stages > 1:
        order = _microbatch(order, len(running), capacity.stages)
    budget_left = budget
    num_prefill_tokens = 0
    for sequence in order:
        allocation = sequence.allocation
        slot = allocation.slot
        position = sequence.num_scheduled_tokens
        num_pending = sequence.num_pending_tokens
        room = allocation.end - position
        if room > budget_left:  # in this loop, a call of `min` would be a tenth of the time
            room = budget_left
        num_tokens = num_pending if num_pending < room else room
        if not num_tokens or slot is None:
            continue

        has_drafts = sequence.has_drafts and sequence.is_started
        num_drafts = draft_depth if has_drafts and room > draft_depth else 0
        # A state is saved only where the host knows the position.
        saves: tuple[StateSave, ...] = ()
        if has_states and not (num_drafts or sequence.num_inflight_drafts):
            tokens_to_boundary = state_interval - position % state_interval
            # With no spare state left on the device, a state exists only where its chunk ends.
            num_tokens = min(num_tokens, tokens_to_boundary + inner_saves_left * state_interval)
            for boundary in range(tokens_to_boundary, num_tokens + 1, state_interval):
                if blocks := kv_cache.allocate_state():
                    saves += (StateSave(boundary, blocks),)
                    inner_saves_left -= boundary < num_tokens

        if not sequence.is_started:
            starts.append(sequence.start(slot, now))
        if not allocation.is_mapped:
            updates += kv_cache.block_table_updates(sequence, slot)
        samples = num_tokens == num_pending
        chunk = Chunk(slot, position, num_tokens + num_drafts, samples, num_drafts, saves)
        sequence.chunk_scheduled(chunk, now)
        sequences.append(sequence)
        chunks.append(chunk)
        if sequence.constraint is not None and samples and sequence.may_need_mask:
            masked = True
        if num_pending > 1:
            num_prefill_tokens += num_tokens
        budget_left -= chunk.num_tokens

    if not chunks:
        return None
    return Step(
        StepPlan(chunks, starts, updates, masked), sequences, budget - budget_left, num_prefill_tokens
    )


def _in_serving_order(
    running: list[Sequence],
    budget: int,
    decode_tokens: int,
    prefill_order: PrefillOrder,
    pacer: PrefillPacer | None,
) -> tuple[list[Sequence], int]:
    """Also returns how much of the budget the step may use."""
    if budget <= len(running):  # too small for all, so they take turns
        return sorted(running, key=attrgetter("served_at")), budget
    order = []
    prefills = []
    for sequence in running:
        is_behind = sequence.num_scheduled_tokens < len(sequence.tokens) - 1  # quicker to ask
        if is_behind and sequence.num_pending_tokens > 1:
            prefills.append(sequence)
        else:
            order.append(sequence)
    room = budget - len(order) * decode_tokens
    if pacer is None or not prefills or not (num_decodes := sum(each.num_pending_tokens for each in order)):
        return order + prefill_order.arrange(prefills, budget, room), budget
    room = pacer.prefill_tokens(budget, num_decodes, draft_depth=decode_tokens - 1)
    return order + prefill_order.arrange(prefills, budget, room), room + num_decodes * decode_tokens


def _microbatch(order: list[Sequence], num_running: int, num_stages: int) -> list[Sequence]:
    """Leaves a step only its share of the decodes, so that every pipeline stage has a step to run.

    The first stage learns a token from the host, so a sequence waits until its last one has come back.
    """
    ready = [each for each in order if each.num_pending_tokens and not each.num_inflight_tokens]
    decoding = sorted((each for each in ready if each.num_pending_tokens == 1), key=attrgetter("served_at"))
    max_decodes = ceil_div(num_running, num_stages)
    postponed = set(decoding[max_decodes:])
    return [sequence for sequence in ready if sequence not in postponed]
