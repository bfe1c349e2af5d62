# SPDX-License-Identifier: Apache-2.0
"""One step on the device, in two halves: `forward` up to the logits, and `finish` to sample and commit.

Both read only tensors whose addresses never change, so a CUDA graph can hold each. Between them the host can
write grammar masks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hostler_api.models.region import NUM_ACCEPTED_DRAFTS
from hostler_api.sizing import Sizing
from hostler_engine.distributed.pipeline import StageReceiver, StageSender, TensorSpec, check_schemas
from hostler_engine.distributed.state import ParallelState
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.layers.forward_batch import ForwardBatch, GroupInputs
from hostler_engine.models.decoder import Decoder
from hostler_engine.models.decoder_layer import HiddenStates
from hostler_engine.protocol.step import NULL_BLOCK, BlockTableUpdate, Chunk, RequestAdvance, StepPlan
from hostler_engine.worker.request_state import set_grammar_mask
from hostler_engine.worker.transfer import upload
from hostler_kernels.ops.drafts.op import SPLIT_DRAFTS
from hostler_kernels.ops.drafts.reference import as_decodes
from hostler_kernels.ops.sampling.op import SAMPLING
from hostler_kernels.ops.step.op import COMMIT, GATHER
from hostler_kernels.ops.step.reference import StepProblem
from hostler_kernels.ops.token_places.op import CHUNK_PLACES
from hostler_kernels.runtime.batch import NOT_YIELDED, PLAN_WIDTH, REQUEST, Batch, RequestTable, StepShape
from hostler_kernels.runtime.routes import Problem


class DraftInput(NamedTuple):
    """What the drafter needs of the target model's forward pass."""

    batch: Batch
    group_inputs: Mapping[str, GroupInputs]
    num_drafts: int  # in all chunks
    hidden: Tensor  # [num_tokens, ...]


class ForwardOutput(NamedTuple):
    """What `forward` leaves beside the logits. Each kind of runner fills in what it has."""

    features: Tensor | None = None  # [num_tokens, hidden_size], if every token's were asked for
    draft_input: DraftInput | None = None
    for_next_stage: Sequence[Tensor] = ()
    logits_shard: Tensor | None = None  # set if the ranks have yet to exchange their logits


class ModelRunner:
    """Runs the model's layers of one pipeline stage. Only `finish` advances a request."""

    def __init__(self, ctx: BuildContext, sizing: Sizing, parallel_state: ParallelState) -> None:
        device = ctx.device.torch_device
        vocab_size = sizing.model.vocab_size
        self.draft_depths = sizing.draft_depths
        self.model = Decoder(ctx, sizing.shard, sizing.stage.layers)
        self.requests = RequestTable.allocate(
            sizing.sequences, ctx.max_length, sizing.block_size, vocab_size, device
        )
        self._regions_by_group = sizing.page_regions_by_group
        # [num_slots, max blocks] for each cache group. The request table holds the first group's.
        self._block_tables = [self.requests.block_table]
        self._block_tables += (
            torch.zeros_like(self.requests.block_table) for _ in self._regions_by_group[1:]
        )
        # A step uses the first `num_chunks` rows of these two.
        self.plan = torch.zeros(ctx.max_chunks, PLAN_WIDTH, dtype=torch.int32, device=device)
        self.logits = torch.zeros(ctx.max_chunks, vocab_size, device=device)
        self._caches: Mapping[str, Tensor] = {}
        self._null_block = 0

        problem = StepProblem(ctx.device, ctx.dtype, sizing.block_size, vocab_size)
        self._gather = ctx.library.bind(GATHER, problem, ctx.max_chunks)
        self._place_in_chunks = ctx.library.bind(CHUNK_PLACES, Problem(ctx.device, ctx.dtype), ctx.max_tokens)
        self._split_drafts: Callable[[Tensor, Tensor, int, int], tuple[Tensor, Tensor]] = as_decodes
        if ctx.draft_depth:
            self._split_drafts = ctx.library.bind(
                SPLIT_DRAFTS, Problem(ctx.device, ctx.dtype), ctx.max_chunks
            )
        self._sample = ctx.library.bind(SAMPLING, problem, ctx.max_chunks)
        self._commit = ctx.library.bind(COMMIT, problem, ctx.max_chunks)
        self.receiver, self.sender = self._connect_stages(ctx, sizing, parallel_state)

    @property
    def state_bytes(self) -> int:
        """The bytes of the tensors that the runner keeps between steps."""
        received = self.receiver.buffers if self.receiver is not None else ()
        tensors = (*self.requests, *self._block_tables[1:], self.plan, self.logits, *received)
        return sum(tensor.nbytes for tensor in tensors)

    def weights_loaded(self) -> None:
        """Does nothing, since only a drafter derives a weight from the model's."""

    def bind_caches(self, caches: Mapping[str, Tensor], null_block: int = 0) -> None:
        """Sets the views of the KV cache and the recurrent states, by their regions' names.

        `null_block` holds zeros, and stands in the block tables for the blocks that a window has left.
        """
        self._caches = caches
        self._null_block = null_block

    def update_block_table(self, update: BlockTableUpdate) -> None:
        entries = slice(update.first, update.first + len(update.blocks))
        blocks = self._null_block if update.blocks[0] == NULL_BLOCK else update.blocks
        upload(self._block_tables[update.group][update.slot, entries], blocks)

    def update_history(self, plan: StepPlan) -> None:
        """Does nothing, since only suffix lookup keeps earlier answers."""

    def set_masks(self, chunks: Sequence[Chunk], shape: StepShape, masks: Mapping[int, bytes]) -> None:
        """Writes the masks that `Executor.sample` got, for a step of these chunks in the device's order."""
        for slot, mask in masks.items():
            set_grammar_mask(self.requests, slot, mask)

    def advance(self, advances: Sequence[RequestAdvance]) -> None:
        """Does nothing, since a stage that samples knows its requests' tokens."""

    def forward(self, num_chunks: int, shape: StepShape, *, all_features: bool = False) -> ForwardOutput:
        """Runs the layers, and leaves the logits of each chunk's last token in `logits`."""
        forward_batch = self.prepare_batch(self.plan[:num_chunks], self.requests, shape)
        last = forward_batch.inputs.last
        if not all_features and shape.longest > 1:
            forward_batch = replace(forward_batch, logits_indices=last)
        features = self.model.features(self._run_layers(forward_batch)).for_head
        last_features = features if len(features) == num_chunks else features.index_select(0, last)
        shard = self.model.start_logits(last_features, self.logits[:num_chunks])
        return ForwardOutput(features=features if all_features else None, logits_shard=shard)

    def finish(
        self, num_chunks: int, shape: StepShape, forward_output: ForwardOutput, next_depth: int
    ) -> Tensor:
        """Samples and commits, and returns [num_chunks, 1] tokens. `logits` stays as it is."""
        plan = self.plan[:num_chunks]
        sampled = self.sample(self.logits[:num_chunks], plan)
        self._commit(plan, self.requests, sampled)
        return sampled[:, None]

    def sample(self, logits: Tensor, plan: Tensor) -> Tensor:
        """Draws [num_chunks] tokens from [num_chunks, vocab_size] logits."""
        return self._sample(logits, plan, self.requests)

    def prepare_batch(self, plan: Tensor, requests: RequestTable, shape: StepShape) -> ForwardBatch:
        """Gathers a step's tokens, positions and cache slots, on the device."""
        batch = self._gather(plan, requests, shape)._replace(gathered_blocks=shape.gathered_blocks)
        group_inputs: dict[str, GroupInputs] = {}
        for table, regions in zip(self._block_tables[1:], self._regions_by_group[1:], strict=True):
            slots = self._gather(plan, requests._replace(block_table=table), shape).slots
            group_inputs |= {region.name: GroupInputs(table, slots) for region in regions}
        return self.forward_batch(batch, group_inputs, shape.drafts)

    def forward_batch(
        self, batch: Batch, group_inputs: Mapping[str, GroupInputs], num_drafts: int
    ) -> ForwardBatch:
        return ForwardBatch(
            batch,
            self._caches,
            self.requests.tokens,
            num_drafts,
            group_inputs=group_inputs,
            place_in_chunks=self._place_in_chunks,
            split_drafts=self._split_drafts,
        )

    def _run_layers(self, forward_batch: ForwardBatch) -> HiddenStates:
        tokens = forward_batch.inputs.tokens
        if self.receiver is None:
            return self.model(self.model.embed(tokens), forward_batch)
        return self.model(self.model.hidden_from(self.receiver.take(len(tokens))), forward_batch)

    @property
    def _num_accepted_drafts(self) -> Tensor | None:
        """[num_slots], in a recurrent model's state: how many drafts each request's last step accepted."""
        region = self._caches.get(NUM_ACCEPTED_DRAFTS.name)
        return None if region is None else region.view(torch.int32)[:, 0]

    def _connect_stages(
        self, ctx: BuildContext, sizing: Sizing, parallel_state: ParallelState
    ) -> tuple[StageReceiver | None, StageSender | None]:
        """Agrees with the stages before and after this one on the tensors that pass between them."""
        peers = parallel_state.pipeline
        if peers is None:
            return None, None

        def schema_before(layer: int) -> list[TensorSpec]:
            return [TensorSpec(shape, dtype) for shape, dtype in self.model.input_specs(layer)]

        stage = sizing.stage
        inputs = schema_before(stage.layers.start)
        outputs = schema_before(stage.layers.stop)
        check_schemas(parallel_state.all_gather_object([repr(inputs), repr(outputs)]), peers.ranks_per_stage)
        receiver = None
        if not stage.is_first:
            receiver = StageReceiver(
                peers,
                inputs,
                max_static_tokens=max(ctx.max_decoding, sizing.graphed_tokens),
                disabled_routes=sizing.config.engine.kernels.disable,
                device=ctx.device.torch_device,
            )
        return receiver, None if stage.is_last else StageSender(peers, outputs)


class NonFinalStageRunner(ModelRunner):
    """Runs a pipeline stage before the last. It samples nothing, and learns new tokens from the host."""

    def forward(self, num_chunks: int, shape: StepShape, *, all_features: bool = False) -> ForwardOutput:
        """Runs the layers, and advances each request as if every draft were accepted."""
        plan = self.plan[:num_chunks]
        forward_batch = self.prepare_batch(plan, self.requests, shape)
        hidden = self._run_layers(forward_batch)
        placeholders = plan.new_zeros(num_chunks)
        self._commit(plan, self.requests, placeholders)
        if self.draft_depths.most and (num_accepted := self._num_accepted_drafts) is not None:
            _scatter_by_slot(num_accepted, plan[:, REQUEST], placeholders)
        return ForwardOutput(for_next_stage=hidden.tensors())

    def finish(
        self, num_chunks: int, shape: StepShape, forward_output: ForwardOutput, next_depth: int
    ) -> Tensor:
        return self.plan.new_full((num_chunks, 1), NOT_YIELDED)

    def advance(self, advances: Sequence[RequestAdvance]) -> None:
        """Replaces the placeholders with what the last stage sampled, and takes back the rejected drafts."""
        if not advances:
            return
        width = self.requests.tokens.shape[1]
        indices, tokens = self._upload_columns(
            [
                (advance.slot * width + position, token)
                for advance in advances
                for position, token in zip(range(advance.position, width), advance.tokens, strict=False)
            ]
        )
        self.requests.tokens.view(-1).index_copy_(0, indices, tokens.int())
        slots, positions, accepted = self._upload_columns(
            [(advance.slot, advance.position, advance.num_accepted_drafts) for advance in advances]
        )
        self.requests.computed.index_copy_(0, slots, (positions + accepted).int())
        if (num_accepted := self._num_accepted_drafts) is not None:
            num_accepted.index_copy_(0, slots, accepted.int())

    def _upload_columns(self, rows: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
        """Uploads a table in one copy, and returns each of its columns as [len(rows)]."""
        columns = torch.empty(len(rows[0]), len(rows), dtype=torch.int64, device=self.plan.device)
        upload(columns, list(zip(*rows, strict=True)))
        return columns.unbind()


def _scatter_by_slot(target: Tensor, slots: Tensor, values: Tensor) -> None:
    """Sets `target[slots] = values`, skipping the slots of -1 without asking the device which those are.

    `target` is [num_slots], and the others are [num_chunks].
    """
    matches = slots == torch.arange(len(target), device=slots.device)[:, None]
    target.copy_((matches * values).sum(1).where(matches.any(1), target))
