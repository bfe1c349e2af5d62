# SPDX-License-Identifier: Apache-2.0
"""Speculative decoding: a step verifies each request's drafts, and then proposes the next ones.

A request's drafts lie after its last token, so a decode chunk simply runs that many tokens more. It then has
a round for each of those tokens. One launch samples all rounds, each as if the drafts before it had been
generated, and a request keeps its samples up to the first that differs from its draft. The noise depends on
the seed and the position alone, so the output is the one that no speculation would give. Any tokens will do
as drafts: a bad one costs only time.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hostler_api.sizing import Sizing
from hostler_engine.distributed.state import ParallelState
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.protocol.step import BlockTableUpdate, Chunk, StepPlan
from hostler_engine.worker.drafters import MTPDrafter, SuffixDrafter
from hostler_engine.worker.model_runner import DraftInput, ForwardOutput, ModelRunner
from hostler_engine.worker.transfer import staging_for
from hostler_kernels.ops.drafts.op import PLAN_ROUNDS, TAKE_ROWS
from hostler_kernels.ops.sampling.op import SAMPLING
from hostler_kernels.ops.step.op import VERIFY
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.runtime.batch import StepShape, mask_words
from hostler_kernels.runtime.routes import Problem


class SpeculativeModelRunner(ModelRunner):
    """Runs the last pipeline stage under speculation. `logits` has each chunk's rounds, chunk after chunk."""

    def __init__(self, ctx: BuildContext, sizing: Sizing, parallel_state: ParallelState) -> None:
        super().__init__(ctx, sizing, parallel_state)
        depths = self.draft_depths
        vocab_size = sizing.model.vocab_size
        self.logits = self.logits.new_zeros(sizing.logit_rows, vocab_size)
        self._masks = self.plan.new_zeros(sizing.logit_rows, mask_words(vocab_size))
        self._unread_accepted = torch.zeros_like(self.requests.computed)  # for a model with no such state
        self._plan_rounds = ctx.library.bind(PLAN_ROUNDS, Problem(ctx.device, ctx.dtype), ctx.max_chunks)
        self._take_rows = ctx.library.bind(TAKE_ROWS, Problem(ctx.device, ctx.dtype), sizing.logit_rows)
        problem = StepProblem(ctx.device, ctx.dtype, sizing.block_size, vocab_size, depths.most)
        self._sample_rounds = ctx.library.bind(SAMPLING, problem, sizing.logit_rows)
        self._verify = ctx.library.bind(VERIFY, problem, ctx.max_chunks)
        self._mtp = (
            MTPDrafter(ctx, self, self._take_rows, wants_fp8_head=sizing.has_fp8_draft_head)
            if depths.has_layer
            else None
        )
        self._lookup = SuffixDrafter(ctx, self) if depths.looks_up else None

    @property
    def state_bytes(self) -> int:
        history = self._lookup.history if self._lookup else ()
        head = self._mtp.fp8_head.packed if self._mtp and self._mtp.fp8_head else ()
        return super().state_bytes + sum(tensor.nbytes for tensor in (self._masks, *history, *head))

    def weights_loaded(self) -> None:
        if self._mtp and self._mtp.fp8_head:
            self._mtp.fp8_head.encode()

    def update_block_table(self, update: BlockTableUpdate) -> None:
        super().update_block_table(update)
        if self._mtp:
            self._mtp.block_table_updated(update)

    def update_history(self, plan: StepPlan) -> None:
        if self._lookup:
            for answer in plan.past_answers:
                self._lookup.remember(answer)
            for start in plan.starts:
                self._lookup.request_started(start)

    def set_masks(self, chunks: Sequence[Chunk], shape: StepShape, masks: Mapping[int, bytes]) -> None:
        if not (shape.draft_depth and masks):
            super().set_masks(chunks, shape, masks)
            return
        num_rounds = 1 + shape.draft_depth
        by_chunk = self._masks[: len(chunks) * num_rounds].view(len(chunks), num_rounds, -1)
        first = 0
        # Neighbours share one copy, since the device may be waiting for these.
        for is_masked, group in groupby(chunks, lambda chunk: chunk.slot in masks):
            neighbours = list(group)
            target = by_chunk[first : first + len(neighbours)]
            first += len(neighbours)
            if is_masked:
                staged = staging_for(target)
                for rounds, chunk in zip(staged.numpy(), neighbours, strict=True):
                    given = np.frombuffer(masks[chunk.slot], "<i4").reshape(-1, rounds.shape[1])[:num_rounds]
                    rounds[: len(given)] = given
                    rounds[len(given) :] = -1
                target.copy_(staged, non_blocking=True)

    def forward(self, num_chunks: int, shape: StepShape, *, all_features: bool = False) -> ForwardOutput:
        """Runs the layers, and leaves each round's logits: after the last token, and after each draft."""
        if not shape.draft_depth and not self._mtp:
            return super().forward(num_chunks, shape, all_features=all_features)
        plan = self.plan[:num_chunks]
        forward_batch = self.prepare_batch(plan, self.requests, shape)
        batch = forward_batch.inputs
        features = self.model.features(self._run_layers(forward_batch))
        num_rounds = 1 + shape.draft_depth
        head_input = features.for_head
        if shape.num_decodes < num_chunks or shape.tokens < num_chunks * num_rounds:
            sampled_from = self._plan_rounds(plan, num_rounds)[1] if shape.draft_depth else batch.last
            head_input = self._take_rows(sampled_from, head_input)
        shard = self.model.start_logits(head_input, self.logits[: len(head_input)])
        draft_input = None
        if self._mtp:
            draft_input = DraftInput(batch, forward_batch.group_inputs, shape.drafts, features.for_draft)
        kept = features.for_head if all_features else None
        return ForwardOutput(features=kept, draft_input=draft_input, logits_shard=shard)

    def finish(
        self, num_chunks: int, shape: StepShape, forward_output: ForwardOutput, next_depth: int
    ) -> Tensor:
        """Returns [num_chunks, rounds + drafts]: each round's token, and then the drafts for `next_depth`."""
        plan = self.plan[:num_chunks]
        depths = self.draft_depths
        num_rounds = 1 + shape.draft_depth
        num_drafts = depths.num_made(next_depth)
        out = plan.new_empty(num_chunks, num_rounds + num_drafts)
        accepted = self._num_accepted_drafts
        last_accepted = self._verify(
            plan,
            self.requests,
            self._sample_each_round(plan, num_rounds).view(num_chunks, num_rounds),
            out,
            self._unread_accepted if accepted is None else accepted,
        )
        if self._mtp:
            assert forward_output.draft_input is not None
            columns = range(num_rounds, num_rounds + min(num_drafts, depths.layer_depth))
            self._mtp.propose(plan, forward_output.draft_input, last_accepted, out, columns)
        if self._lookup and num_drafts > depths.layer_depth:
            self._lookup.propose(plan, out)
        return out

    def _sample_each_round(self, plan: Tensor, num_rounds: int) -> Tensor:
        """Returns [num_chunks x num_rounds] tokens."""
        if num_rounds == 1:
            return self.sample(self.logits[: len(plan)], plan)
        rows, _ = self._plan_rounds(plan, num_rounds)
        return self._sample_rounds(self.logits[: len(rows)], rows, self.requests._replace(masks=self._masks))
