# SPDX-License-Identifier: Apache-2.0
"""The scheduler's part in speculation: each step's depth, and the answers that lookup may draft from.

Both travel in the plan, so all ranks agree on them.
"""

import dataclasses
from typing import NamedTuple

from msgspec.structs import replace

from hostler_api.draft_depths import HISTORY_TOKENS
from hostler_api.reports import Capacity
from hostler_engine.protocol.step import PastAnswer, StepResult
from hostler_engine.scheduler.batch import Step
from hostler_engine.scheduler.depth_policy import DepthPolicy
from hostler_engine.scheduler.sequence import Sequence
from hostler_kernels.runtime.rounding import ceil_div

_MIN_ANSWER_TOKENS = 4
_MAX_ANSWER_TOKENS = HISTORY_TOKENS // 8  # of a longer one, only the end is kept
_PROMPT_TOKENS_KEPT = 8  # so that a match can lead into an answer's start


class StepDepths(NamedTuple):
    verified: int = 0
    next: int = 0  # the step makes drafts for a step of this depth


class DraftPlanner:
    def __init__(self, capacity: Capacity) -> None:
        self._depths = capacity.draft_depths
        self._num_stages = capacity.stages
        self._policy = DepthPolicy(self._depths)
        self._answers: list[PastAnswer] = []  # they go out with the next plan
        self._completed_at: float | None = None
        self._step_size = 1  # each stage's share of the running sequences, by which steps are compared

    def choose(self, running: list[Sequence], budget: int) -> StepDepths:
        """Returns the next step's depths. Where it can, it keeps to a depth that every decode can take."""
        depths = self._depths
        if len(depths.choices) == 1 or not running:
            return StepDepths(depths.least, depths.least)
        most = min(budget, depths.max_rows) // len(running) - 1
        choices = [depth for depth in depths.choices if depth <= most] or [depths.least]
        acceptances = [sequence.acceptance for sequence in running]
        self._step_size = min(ceil_div(len(running), self._num_stages), depths.max_chunks)
        wanted = self._policy.choose(acceptances, self._step_size, choices)
        if any(sequence.request.wants_all_drafts for sequence in running):
            wanted = choices[-1]

        has_prefills = False
        ready = depths.most
        for sequence in running:
            num_pending = sequence.num_pending_tokens
            room = sequence.allocation.end - sequence.num_scheduled_tokens
            if num_pending > 1:
                has_prefills = True
            elif num_pending and room > 0:
                has_drafts = sequence.is_started and sequence.has_drafts
                ready = min(ready, room - 1, sequence.num_drafts_made if has_drafts else 0)
        if has_prefills:
            choices = [depth for depth in depths.beside_prefills if depth in choices]
            if wanted > depths.least:
                wanted = max(wanted, choices[-1])
        verified = max((depth for depth in choices if depth <= min(wanted, ready)), default=depths.least)
        return StepDepths(verified, wanted)

    def finish_plan(self, step: Step, depths: StepDepths) -> Step:
        """Adds what the drafters need to a step that has been filled."""
        num_made = self._depths.num_made(depths.next)
        for sequence in step.sequences:
            sequence.num_drafts_made = num_made
        plan = replace(step.plan, next_draft_depth=depths.next, past_answers=self._answers)
        self._answers = []
        return dataclasses.replace(step, plan=plan)

    def step_completed(self, step: Step, result: StepResult, now: float) -> None:
        """Learns from a step, before its sequences take its outputs."""
        depths = self._depths
        if len(depths.choices) == 1:
            return
        chunks = step.plan.chunks
        depth = chunks[0].num_drafts
        is_steady = depths.num_made(step.plan.next_draft_depth or 0) == depths.num_made(depth)
        for sequence, chunk, output in zip(step.sequences, chunks, result.outputs, strict=True):
            if chunk.is_decode:
                sequence.acceptance.score(sequence.drafts, output.tokens, depths.layer_depth)
            if chunk.num_tokens != 1 + depth or chunk.num_drafts != depth or not sequence.num_output_tokens:
                is_steady = False
        # Such a step follows another at once, so this is its time on the device or on the host, if longer.
        if is_steady and self._completed_at is not None:
            self._policy.add_timing(self._step_size, depth, now - self._completed_at)
        self._completed_at = now
        self._policy.step_ended()

    def sequence_ended(self, sequence: Sequence) -> None:
        if self._depths.looks_up and sequence.num_output_tokens >= _MIN_ANSWER_TOKENS and not sequence.broken:
            count = min(sequence.num_output_tokens + _PROMPT_TOKENS_KEPT, _MAX_ANSWER_TOKENS)
            self._answers.append(PastAnswer(sequence.owner, sequence.tokens[-count:]))
