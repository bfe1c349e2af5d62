# SPDX-License-Identifier: Apache-2.0
"""The scheduler's part in speculation: each step's depth, and the answers that lookup may draft from.

Both travel in the plan, so all ranks agree on them.
"""

from bisect import bisect_right
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from hostler_api.draft_depths import HISTORY_TOKENS
from hostler_api.prefill_graphs import prefill_graphs, smallest_graph
from hostler_api.reports import Capacity
from hostler_engine.protocol.step import PastAnswer, StepResult
from hostler_engine.scheduler.batch import Step
from hostler_engine.scheduler.depth_policy import DepthPolicy
from hostler_engine.scheduler.sequence import Sequence
from hostler_kernels.runtime.rounding import ceil_div

_MIN_ANSWER_TOKENS = 4
_MAX_ANSWER_TOKENS = HISTORY_TOKENS // 8  # of a longer one, only the end is kept
_PROMPT_TOKENS_KEPT = 8  # so that a match can lead into an answer's start
# Steps without drafts look some up to score them: for about this many sequences a step, on average.
_SCORED_SEQUENCES = 4
_ACCEPTANCE = attrgetter("acceptance")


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
        self._num_planned = 0
        self._wanting_all_drafts: set[Sequence] = set()
        self._wanting_no_drafts: set[Sequence] = set()
        self._graphs = prefill_graphs(self._depths, capacity.graphed_tokens)

    def choose(self, running: list[Sequence], budget: int) -> StepDepths:
        """Returns the next step's depths. Where it can, it keeps to a depth that every decode can take."""
        depths = self._depths
        if len(depths.choices) == 1 or not running:
            return StepDepths(depths.least, depths.least)
        most = min(budget, depths.max_rows) // len(running) - 1
        choices = depths.choices[: max(1, bisect_right(depths.choices, most))]
        self._step_size = min(ceil_div(len(running), self._num_stages), depths.max_chunks)
        if self._wanting_no_drafts and self._wanting_no_drafts.issuperset(running):
            return StepDepths()
        wanted = self._policy.choose(map(_ACCEPTANCE, running), self._step_size, choices)
        if self._wanting_all_drafts and not self._wanting_all_drafts.isdisjoint(running):
            wanted = choices[-1]
        if not wanted:
            return StepDepths(0, depths.most if self._scores_lookup(choices) else 0)

        prefills = []
        ready = depths.most
        for sequence in running:
            num_pending = sequence.num_pending_tokens
            room = sequence.allocation.end - sequence.num_scheduled_tokens
            if num_pending > 1:
                prefills.append(num_pending)
            elif num_pending and room > 0:
                has_drafts = sequence.is_started and sequence.has_drafts
                ready = min(ready, room - 1, sequence.num_drafts_made if has_drafts else 0)
        if prefills:
            choices = tuple(depth for depth in depths.beside_prefills if depth in choices)
            if wanted > depths.least:
                wanted = max(wanted, choices[-1])
        verified = max((depth for depth in choices if depth <= min(wanted, ready)), default=depths.least)
        if prefills and self._would_lose_graph(verified, len(running) - len(prefills), prefills):
            verified = depths.least
        return StepDepths(verified, wanted)

    def finish_plan(self, step: Step, depths: StepDepths) -> Step:
        """Adds what the drafters need to a step that has been filled."""
        num_made = self._depths.num_made(depths.next)
        for sequence in step.sequences:
            sequence.num_drafts_made = num_made
        plan = replace(step.plan, next_draft_depth=depths.next, past_answers=self._answers)
        self._answers = []
        self._num_planned += 1
        return Step(plan, step.sequences, step.num_tokens, step.num_prefill_tokens)

    def step_completed(self, step: Step, result: StepResult, now: float) -> None:
        """Learns from a step, before its sequences take its outputs."""
        depths = self._depths
        if len(depths.choices) == 1:
            return
        chunks = step.plan.chunks
        depth = chunks[0].num_drafts
        num_right = 0
        for sequence, chunk, output in zip(step.sequences, chunks, result.outputs, strict=True):
            if sequence.drafts and chunk.is_decode:
                num_right += sequence.acceptance.score(sequence.drafts, output.tokens, depths.layer_depth)
        # Such a step follows another at once, so this is its time on the device or on the host, if longer.
        is_steady = not (step.num_prefill_tokens or step.plan.starts)
        is_steady &= step.num_tokens == len(chunks) * (1 + depth)
        next_depth = step.plan.next_draft_depth or 0
        is_steady &= min(next_depth, depths.layer_depth) == min(depth, depths.layer_depth)
        if is_steady and self._completed_at is not None:
            self._policy.add_timing(self._step_size, depth, now - self._completed_at)
        self._completed_at = now
        self._policy.step_ended(had_right_drafts=num_right > 0)

    def sequence_added(self, sequence: Sequence) -> None:
        if sequence.request.wants_all_drafts:
            self._wanting_all_drafts.add(sequence)
        elif sequence.request.wants_no_drafts and self._depths.is_default:
            self._wanting_no_drafts.add(sequence)

    def sequence_ended(self, sequence: Sequence) -> None:
        self._wanting_all_drafts.discard(sequence)
        self._wanting_no_drafts.discard(sequence)
        if self._depths.looks_up and sequence.num_output_tokens >= _MIN_ANSWER_TOKENS and not sequence.broken:
            count = min(sequence.num_output_tokens + _PROMPT_TOKENS_KEPT, _MAX_ANSWER_TOKENS)
            self._answers.append(PastAnswer(sequence.owner, sequence.tokens[-count:]))

    def _would_lose_graph(self, depth: int, num_decodes: int, prefills: list[int]) -> bool:
        """Whether a graph holds prefills of these lengths beside the decodes, but not beside their drafts."""
        holder = partial(
            smallest_graph,
            self._graphs,
            num_decodes=num_decodes,
            num_prefills=len(prefills),
            num_prefill_tokens=sum(prefills),
        )
        return depth > self._depths.least and holder(depth) is None and holder(self._depths.least) is not None

    def _scores_lookup(self, choices: tuple[int, ...]) -> bool:
        """Whether a step without drafts looks some up. Each pipeline stage's share gets its turn."""
        if self._depths.has_layer or len(choices) == 1:
            return False
        period = ceil_div(self._step_size, _SCORED_SEQUENCES)
        return self._num_planned // self._num_stages % period == 0
