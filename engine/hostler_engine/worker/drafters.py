# SPDX-License-Identifier: Apache-2.0
"""The two sources of drafts: the checkpoint's draft layer, and suffix lookup. Both run on the device.

Each writes a request's drafts into the request table, after its last token.
"""

import logging
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hostler_api.draft_depths import HISTORY_PAGE, HISTORY_TOKENS
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.draft_head import FP8Head, can_copy_to_fp8
from hostler_engine.protocol.step import NULL_BLOCK, BlockTableUpdate, PastAnswer, RequestStart
from hostler_engine.worker.model_runner import DraftInput, ModelRunner
from hostler_engine.worker.transfer import upload
from hostler_kernels.ops.drafts.op import EXTEND_CHAIN, NEXT_TOKENS
from hostler_kernels.ops.drafts.reference import Chain
from hostler_kernels.ops.ngram_draft.op import NGRAM_DRAFT
from hostler_kernels.ops.ngram_draft.reference import SEPARATOR, History, NGramDraftProblem
from hostler_kernels.runtime.batch import StepShape
from hostler_kernels.runtime.routes import Problem

log = logging.getLogger(__name__)


class SuffixDrafter:
    """Proposes what followed a request's last tokens before: in itself, or in its owner's earlier answers.

    Those answers lie in a ring of fixed size, in which a new one overwrites the oldest. If a draft layer has
    made the first drafts, the match ends with them, so a long one is a place where the two agree.
    """

    def __init__(self, ctx: BuildContext, runner: ModelRunner) -> None:
        depths = runner.draft_depths
        device = ctx.device.torch_device
        num_pages = HISTORY_TOKENS // HISTORY_PAGE
        self._requests = runner.requests
        self.history = History(
            tokens=torch.full((HISTORY_TOKENS,), SEPARATOR, dtype=torch.int32, device=device),
            page_owners=torch.zeros(num_pages, dtype=torch.int64, device=device),
            request_owners=torch.zeros_like(runner.requests.computed, dtype=torch.int64),
        )
        self._next_page = 0
        problem = NGramDraftProblem(
            ctx.device,
            ctx.dtype,
            depth=depths.most - depths.layer_depth,
            num_given=depths.layer_depth,
            history_pages=num_pages,
            page_size=HISTORY_PAGE,
        )
        self._look_up = ctx.library.bind(NGRAM_DRAFT, problem, ctx.max_chunks)

    def request_started(self, start: RequestStart) -> None:
        upload(self.history.request_owners[start.slot : start.slot + 1], start.owner)

    def remember(self, answer: PastAnswer) -> None:
        """Writes an answer and at least one separator, which keeps any match or draft from crossing out."""
        num_pages = len(answer.tokens) // HISTORY_PAGE + 1
        if self._next_page + num_pages > len(self.history.page_owners):
            self._next_page = 0
        pages = slice(self._next_page, self._next_page + num_pages)
        self._next_page = pages.stop
        padded = np.full(num_pages * HISTORY_PAGE, SEPARATOR, np.int32)
        padded[: len(answer.tokens)] = answer.tokens
        upload(self.history.tokens[pages.start * HISTORY_PAGE : pages.stop * HISTORY_PAGE], padded)
        upload(self.history.page_owners[pages], answer.owner)

    def propose(self, plan: Tensor, out: Tensor) -> None:
        """Fills the last columns of `out`, [num_chunks, ...], with the drafts that are left to lookup."""
        self._look_up(plan, self._requests.tokens, self._requests.computed, self.history, out)


class MTPDrafter:
    """Multi-token prediction (MTP) with the checkpoint's draft layer.

    The layer runs over the whole step again, which fills its cache and gives the first draft. Each further
    draft takes one more pass, over one token for each request.
    """

    def __init__(
        self,
        ctx: BuildContext,
        runner: ModelRunner,
        take_rows: Callable[[Tensor, Tensor], Tensor],
        *,
        wants_fp8_head: bool,
    ) -> None:
        self._runner = runner
        self._take_rows = take_rows
        head = runner.model.head.weight
        self.fp8_head = FP8Head(ctx, head) if wants_fp8_head and can_copy_to_fp8(head) else None
        if wants_fp8_head and self.fp8_head is None:
            log.warning("Drafts use the model's own head: it is quantized, or its width does not suit FP8")
        self._block_size = ctx.block_size * ctx.dcp_group.world_size
        self._max_length = ctx.max_length
        computed = runner.requests.computed
        self._chain = Chain(
            runner.requests.tokens,
            computed,
            allocated=torch.zeros_like(computed),
            advanced=torch.zeros_like(computed),
        )
        self._table_ends: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by slot and cache group
        problem = Problem(ctx.device, ctx.dtype)
        self._next_tokens = ctx.library.bind(NEXT_TOKENS, problem, ctx.max_tokens)
        self._extend_chain = ctx.library.bind(EXTEND_CHAIN, problem, ctx.max_chunks)

    def block_table_updated(self, update: BlockTableUpdate) -> None:
        if update.blocks[0] == NULL_BLOCK:
            return
        ends = self._table_ends[update.slot]
        ends[update.group] = update.first + len(update.blocks)
        length = min(ends.values()) * self._block_size
        upload(self._chain.allocated[update.slot : update.slot + 1], min(self._max_length, length))

    def propose(
        self, plan: Tensor, target: DraftInput, last_accepted: Tensor, out: Tensor, columns: range
    ) -> None:
        """Writes a draft into each of those columns of `out`. Even for none, its cache must take the step.

        `last_accepted`, [num_chunks], is the index of the token that each chunk's newest was sampled from.
        """
        runner = self._runner
        model = runner.model
        chain = self._chain
        batch = runner.forward_batch(target.batch, target.group_inputs, target.num_drafts)
        next_tokens = self._next_tokens(batch.request_indices, batch.positions, chain.tokens)
        every_token = model.mtp(target.hidden, next_tokens, batch)
        if not columns:
            return
        features = self._take_rows(last_accepted, every_token.for_head)
        is_same = every_token.hidden is every_token.for_head
        hidden = features if is_same else self._take_rows(last_accepted, every_token.hidden)
        topk_indices = None
        if every_token.topk_indices is not None:
            topk_indices = self._take_rows(last_accepted, every_token.topk_indices)
        del every_token  # it is as large as the step

        advanced = runner.requests._replace(computed=chain.advanced)
        shape = StepShape(tokens=len(plan), num_decodes=len(plan), longest=1)
        link = self._extend_chain(plan, last_accepted, chain, out, column=0, ahead=0)
        for ahead, column in enumerate(columns, 1):
            if ahead > 1:
                batch = runner.prepare_batch(link.pass_plan, advanced, shape)
                features, hidden, _ = model.mtp(hidden, link.drafts, batch, topk_indices)
            sampled = runner.sample(model.draft_logits(features, self.fp8_head), link.sample_plan)
            link = self._extend_chain(plan, sampled, chain, out, column, ahead)
