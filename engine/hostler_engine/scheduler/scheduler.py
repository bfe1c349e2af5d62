# SPDX-License-Identifier: Apache-2.0
"""Turns requests into step plans, and step results into outputs."""

import logging
import time
from collections.abc import Callable

from hostler_api.reports import Capacity
from hostler_engine.cache.offload import Offload
from hostler_engine.protocol.messages import Output, Stats, Submit
from hostler_engine.protocol.step import Chunk, ChunkOutput, StepResult, mask_allows
from hostler_engine.scheduler.batch import Step, TokenBudget, fill_step
from hostler_engine.scheduler.drafts import DraftPlanner, StepDepths
from hostler_engine.scheduler.flush import CacheFlush
from hostler_engine.scheduler.kv_cache_manager import KVCacheManager
from hostler_engine.scheduler.prefill_order import PrefillOrder
from hostler_engine.scheduler.prefill_pacer import PrefillPacer
from hostler_engine.scheduler.queues import RequestQueues
from hostler_engine.scheduler.sequence import Constraint, Sequence
from hostler_kernels.runtime.rounding import ceil_div

log = logging.getLogger(__name__)

_MAX_SINGLE_TOKEN_OOMS = 3
_MAX_OOMS_WITHOUT_PROGRESS = 24  # more than the halvings of the largest budget
_NOT_FINITE = "the model's logits are not finite. Use engine.dtype bfloat16 or float32, or check the weights"


class Scheduler:
    """Plans steps, which may be several ahead and complete in order. Only the newest can be rolled back."""

    def __init__(
        self,
        capacity: Capacity,
        tiers: Offload | None = None,
        clock: Callable[[], float] = time.monotonic,
        pacer: PrefillPacer | None = None,
    ) -> None:
        self.clock = clock
        self._capacity = capacity
        self._speculates = capacity.draft_depth > 0
        self._drafts = DraftPlanner(capacity) if self._speculates else None
        self._tiers = tiers
        self._pacer = pacer
        self._kv_cache = KVCacheManager(capacity, tiers)
        self._queues = RequestQueues(self._kv_cache, capacity, clock())
        self._budget = TokenBudget(capacity.max_batch_tokens)
        self._prefill_order = PrefillOrder()
        self._sequences: dict[int, Sequence] = {}  # by their requests' ids
        self._awaiting_grammar: list[Sequence] = []
        self._outputs: list[Output] = []
        self._flush: CacheFlush | None = None
        self._allow_all_mask = b"\xff" * 4 * ceil_div(capacity.vocab_size, 32)

        self._last_result = StepResult(())
        self._num_steps = 0
        self._num_ooms = 0
        self._num_drafts = 0
        self._num_draft_tokens = 0
        self._num_accepted_by_position = [0] * capacity.draft_depth

    @property
    def idle(self) -> bool:
        return not self._sequences and not self._kv_cache.pending_free

    def add(self, request: Submit, constraint: Constraint | None = None) -> None:
        limit = self._capacity.max_model_len
        if not request.prompt or not 0 < request.max_tokens <= limit - len(request.prompt):
            error = (
                f"{len(request.prompt)} prompt tokens and {request.max_tokens} new ones do not fit {limit}"
            )
            self._outputs.append(Output(request.id, finish="error", error=error, refused=True))
            return
        sequence = Sequence(request, constraint, self._capacity, self.clock())
        self._sequences[request.id] = sequence
        self._queues.add(sequence)
        if self._drafts:
            self._drafts.sequence_added(sequence)
        if constraint is not None:
            self._awaiting_grammar.append(sequence)

    def abort(self, request_id: int) -> None:
        if (sequence := self._sequences.get(request_id)) is not None:
            self._end(sequence)

    def flush_cache(self) -> None:
        """Begins a flush, which proceeds while no request does. `stats` tells when it has ended."""
        if self._tiers is not None:
            self._flush = CacheFlush(self._kv_cache, self._tiers)

    def plan(self) -> Step | None:
        """Returns the next step, or None if nothing can run until a step, a copy or a grammar ends."""
        now = self.clock()
        self._kv_cache.finish_copies()
        if self._flush is not None and self.idle:
            self._flush.advance()
        self._kv_cache.free_blocks_outside_windows(self._queues.running)
        self._refuse_failed_grammars()
        self._queues.update(now)
        running = self._queues.running
        budget = self._budget.num_tokens
        depths = self._drafts.choose(running, budget) if self._drafts else StepDepths()
        step = fill_step(
            running,
            budget,
            self._capacity,
            self._kv_cache,
            self._prefill_order,
            self._pacer,
            now,
            depths.verified,
        )
        return self._drafts.finish_plan(step, depths) if self._drafts and step else step

    def masks(self, step: Step) -> dict[int, bytes]:
        """Returns the grammar masks of a masked step, by slot. Every earlier step must have completed."""
        masks_by_slot = {}
        for sequence, chunk in step:
            constraint = sequence.constraint
            if constraint is None or not chunk.samples or sequence.ended:
                continue
            masks = [constraint.mask()]
            if constraint.error is not None:
                self._fail(sequence, constraint.error, refused=True)
                continue
            if constraint.complete:
                self._end(sequence, Output(sequence.request.id, finish="stop"))
                continue
            if chunk.num_drafts and mask_allows(masks[0], sequence.drafts[0]):
                masks += constraint.masks_after(sequence.drafts[: chunk.num_drafts])
            if any(masks):
                masks_by_slot[chunk.slot] = b"".join(mask or self._allow_all_mask for mask in masks)
        return masks_by_slot

    def complete(self, step: Step, result: StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        self._num_steps += 1
        self._last_result = result
        self._budget.step_succeeded()
        if self._drafts:
            self._drafts.step_completed(step, result, self.clock())
        for sequence, chunk, chunk_output in zip(
            step.sequences, step.plan.chunks, result.outputs, strict=True
        ):
            self._complete_chunk(sequence, chunk, chunk_output)

    def observe(self, step: Step, seconds: float) -> None:
        """Takes the time that a completed step has had the device for."""
        if self._pacer is not None and 0 < step.num_prefill_tokens < step.num_tokens:
            self._pacer.observe(step.num_prefill_tokens, seconds)

    def roll_back(self, step: Step) -> None:
        """Undoes a step that ran out of memory, so that a smaller one takes its place."""
        self._num_ooms += 1
        for sequence, chunk in step:
            sequence.chunk_rolled_back(chunk)
            for save in chunk.state_saves:
                self._kv_cache.unpin(save.blocks)
            # The step may have advanced a recurrent state in part, and that cannot be undone.
            sequence.needs_readmission = self._capacity.state_blocks > 0
            if sequence.needs_readmission and not sequence.ended:
                self._count_lost_state(sequence)
            self._kv_cache.finish_free(sequence)
        self._budget.step_failed(step.num_tokens)
        log.warning(
            "A step of %d tokens ran out of memory; trying %d", step.num_tokens, self._budget.num_tokens
        )
        if step.num_tokens == 1:
            self._count_single_token_oom(step.sequences[0])

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def stats(self) -> Stats:
        queues = self._queues
        kv_cache = self._kv_cache
        num_restoring = 0
        if self._tiers is not None:
            num_restoring = sum(sequence.allocation.restore is not None for sequence in queues.running)
        num_waiting = queues.num_waiting
        return Stats(
            steps=self._num_steps + (self._tiers.progress if self._tiers is not None else 0),
            running=len(queues.running) - num_restoring,
            waiting=num_waiting + num_restoring,
            deferred=min(queues.num_deferred, num_waiting) + num_restoring,
            kv_cache_usage=1 - kv_cache.pool.num_free_blocks / kv_cache.pool.size,
            preemptions=queues.num_preemptions,
            ooms=self._num_ooms,
            prefix_queries=kv_cache.prefix_queries,
            prefix_hits=kv_cache.prefix_hits,
            external_prefix_queries=kv_cache.tier_queries,
            external_prefix_hits=kv_cache.tier_hits,
            drafts=self._num_drafts,
            draft_tokens=self._num_draft_tokens,
            accepted=tuple(self._num_accepted_by_position),
            compilations=self._last_result.compilations,
            peak_memory=self._last_result.peak_memory,
            tiers=self._tiers.stats() if self._tiers is not None else {},
            is_flushed=self._flush is not None and self._flush.is_done,
        )

    def check(self) -> None:
        """Raises, with the numbers, if a slot or a block has leaked or is given out twice."""
        self._kv_cache.check(self._queues.running)

    def _complete_chunk(self, sequence: Sequence, chunk: Chunk, chunk_output: ChunkOutput) -> None:
        sequence.chunk_completed(chunk, chunk_output)
        if chunk.num_drafts and not sequence.ended:
            self._count_draft(chunk.num_drafts, num_accepted=len(chunk_output.tokens) - 1)
        if chunk_output.broken:
            sequence.broken = True
            if not sequence.ended:
                log.error("A request fails, because %s", _NOT_FINITE)
                self._fail(sequence, _NOT_FINITE)
        output = None if sequence.ended else sequence.append_output(chunk_output)

        if sequence.allocation.state_blocks:
            self._kv_cache.release_loaded_state(sequence)
        chunk_end = chunk.position + chunk.num_tokens
        if not sequence.broken:
            # A step planned before the sequence ended may have run a token that the host never kept.
            # Under speculation the last token's place may hold a rejected draft.
            num_known_tokens = len(sequence.tokens) - self._speculates
            self._kv_cache.cache_blocks(
                sequence, chunk_end if chunk_end < num_known_tokens else num_known_tokens
            )
        for save in chunk.state_saves:
            self._kv_cache.cache_state(sequence, chunk.position + save.num_tokens, save.blocks)

        if output is not None and output.finish is not None:
            self._end(sequence, output)
        elif output is not None:
            self._outputs.append(output)
        if not sequence.is_running:
            self._kv_cache.finish_free(sequence)

    def _count_draft(self, num_tokens: int, num_accepted: int) -> None:
        self._num_drafts += 1
        self._num_draft_tokens += num_tokens
        for position in range(num_accepted):
            self._num_accepted_by_position[position] += 1

    def _count_lost_state(self, sequence: Sequence) -> None:
        """Fails a sequence that keeps computing a lost state again without getting further."""
        if sequence.num_scheduled_tokens > sequence.furthest_oom_position:
            sequence.furthest_oom_position = sequence.num_scheduled_tokens
            sequence.num_ooms_without_progress = 0
        else:
            sequence.num_ooms_without_progress += 1
        if sequence.num_ooms_without_progress == _MAX_OOMS_WITHOUT_PROGRESS:
            self._fail(
                sequence, "the device keeps running out of memory before this request gets any further"
            )

    def _count_single_token_oom(self, sequence: Sequence) -> None:
        """Fails a sequence for which no step is small enough."""
        sequence.num_single_token_ooms += 1
        if sequence.num_single_token_ooms == _MAX_SINGLE_TOKEN_OOMS and not sequence.ended:
            log.error("A step of one token keeps running out of memory, so its request fails")
            self._fail(sequence, "the device is out of memory even for one token of this request")
            self._budget.reset()

    def _refuse_failed_grammars(self) -> None:
        still_compiling = []
        for sequence in self._awaiting_grammar:
            if sequence.ended or sequence.constraint is None:
                continue
            if not sequence.constraint.ready:
                still_compiling.append(sequence)
            elif sequence.constraint.error is not None:
                self._fail(sequence, sequence.constraint.error, refused=True)
        self._awaiting_grammar = still_compiling

    def _fail(self, sequence: Sequence, error: str, *, refused: bool = False) -> None:
        self._end(sequence, Output(sequence.request.id, finish="error", error=error, refused=refused))

    def _end(self, sequence: Sequence, last_output: Output | None = None) -> None:
        sequence.ended = True
        del self._sequences[sequence.request.id]
        self._queues.remove(sequence)
        if self._drafts:
            self._drafts.sequence_ended(sequence)
        if last_output is not None:
            self._outputs.append(last_output)
